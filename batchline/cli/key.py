"""`batchline key`"""

from datetime import UTC, datetime

import click

from batchline.cli._registry import open_registry


@click.group("key")
def command() -> None:
    """Create or revoke an API key.

    \b
    Example:
      batchline key create shop
    """


@command.command()
@click.argument("name")
@click.option(
    "--scope",
    type=click.Choice(["predict", "manage"]),
    default="predict",
    show_default=True,
    help="A manage key can also predict.",
)
@click.option("--model", "models", multiple=True, metavar="M", help="Only this model; repeatable.")
@click.option("--signing", is_flag=True, help="Make a token for signed EAS requests to one model.")
@click.option("--rate", type=click.IntRange(min=1), metavar="N", help="Requests a second, at most.")
@click.option(
    "--expires",
    type=click.DateTime(["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]),
    metavar="TIME",
    help="When the key stops working: 2030-01-31 or 2030-01-31T12:00:00, in UTC.",
)
@click.option("--may-trust-code", is_flag=True, help="Let a manage key register code.")
def create(
    name: str,
    scope: str,
    models: tuple[str, ...],
    signing: bool,
    rate: int | None,
    expires: datetime | None,
    may_trust_code: bool,
) -> None:
    """Print a new key. It cannot be shown again.

    \b
    Example:
      batchline key create shop --model iris --rate 100
    """
    created = open_registry().create_key(
        name,
        scope=scope,
        models=models,
        signing=signing,
        rate=rate,
        expires_at=expires and expires.replace(tzinfo=expires.tzinfo or UTC),
        may_trust_code=may_trust_code,
    )
    click.echo(created["key"])


@command.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Stop the key NAME from working, at once.

    \b
    Example:
      batchline key revoke shop
    """
    open_registry().revoke_key(name)
    click.echo(f"revoked {name}", err=True)
