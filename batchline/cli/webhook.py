"""Defines `batchline webhook`, which adds, lists, rotates and removes webhooks."""

import click

from batchline.cli import _records
from batchline.cli._registry import open_registry


@click.group("webhook")
def command() -> None:
    """Announce moves and drift to other systems.

    \b
    Example:
      batchline webhook add deploys https://hooks.example.com/batchline
    """


@command.command()
@click.argument("name")
@click.argument("url")
@click.option("--model", "models", multiple=True, metavar="M", help="Only this model; repeatable.")
def add(name: str, url: str, models: tuple[str, ...]) -> None:
    """Announce moves to URL, which BATCHLINE_CALLBACK_URLS must allow, and print the secret.

    \b
    Example:
      batchline webhook add deploys https://hooks.example.com/batchline --model iris
    """
    click.echo(open_registry().add_webhook(name, url, models)["secret"])
    click.echo(f"added {name}; give its receiver this secret, which is not shown again", err=True)


@command.command("list")
@_records.as_json
def list_(as_json: bool) -> None:
    """List the webhooks.

    \b
    Example:
      batchline webhook list
    """
    _records.show(open_registry().webhooks(), "name url models", as_json, "No webhooks.")


@command.command()
@click.argument("name")
@click.option(
    "--grace",
    type=int,
    metavar="HOURS",
    help="How long the old secret signs too; 0 ends it at once. By default 24.",
)
def rotate(name: str, grace: int | None) -> None:
    """Print a new secret for the webhook NAME.

    \b
    Example:
      batchline webhook rotate deploys --grace 48
    """
    rotated = open_registry().rotate_webhook(name, **_records.given(grace_hours=grace))
    click.echo(rotated["secret"])
    ends = rotated["old_secrets_until"]
    click.echo(
        f"the old secret signs until {ends[-1]}" if ends else "the old secret ended", err=True
    )


@command.command()
@click.argument("name")
def remove(name: str) -> None:
    """Stop announcing to the webhook NAME.

    \b
    Example:
      batchline webhook remove deploys
    """
    open_registry().remove_webhook(name)
    click.echo(f"removed {name}", err=True)
