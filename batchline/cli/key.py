"""Defines `batchline key`, which manages API keys."""

from datetime import datetime
from typing import Any

import click

from batchline.cli import _records
from batchline.cli._registry import open_registry

_models = click.option(
    "--model", "models", multiple=True, metavar="M", help="Only this model; repeatable."
)
_team = click.option("--team", metavar="TEAM", help="Let it reach this team's models.")
_all_teams = click.option("--all-teams", is_flag=True, help="Let it reach every team's models.")
_rate = click.option(
    "--rate", type=click.IntRange(min=1), metavar="N", help="Requests a second, at most."
)
_expires = click.option(
    "--expires",
    type=_records.Time(),
    metavar="TIME",
    help="When the key stops working: 2030-01-31 or 2030-01-31T12:00:00, in UTC.",
)


@click.group("key")
def command() -> None:
    """Create, list, limit, rotate or revoke API keys.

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
@_models
@_team
@_all_teams
@click.option("--signing", is_flag=True, help="Make a token for signed EAS requests to one model.")
@_rate
@_expires
@click.option("--may-trust-code", is_flag=True, help="Let a manage key register code.")
@click.option("--may-approve", is_flag=True, help="Let a manage key approve others' moves.")
@click.option("--may-read-log", is_flag=True, help="Let a manage key use the prediction log.")
@click.option("--owner", metavar="USER", help="The person whose key it is. By default, you.")
def create(
    name: str,
    scope: str,
    models: tuple[str, ...],
    team: str | None,
    all_teams: bool,
    signing: bool,
    rate: int | None,
    expires: datetime | None,
    may_trust_code: bool,
    may_approve: bool,
    may_read_log: bool,
    owner: str | None,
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
        expires_at=expires,
        may_trust_code=may_trust_code,
        **_records.given(may_approve=may_approve, may_read_log=may_read_log, owner=owner),
        **_records.given(team=team, all_teams=all_teams),
    )
    click.echo(created["key"])


@command.command("list")
@click.option("--revoked", is_flag=True, help="List the revoked ones instead.")
@_records.as_json
def list_(revoked: bool, as_json: bool) -> None:
    """List the keys, with their limits and last use.

    \b
    Example:
      batchline key list
    """
    keys = open_registry().keys(revoked)
    fields = "name status scope models rate expires_at last_used_at owner"
    fields += "".join(f" {f}" for f in ("team", "all_teams") if any(key.get(f) for key in keys))
    _records.show(keys, fields, as_json, "No keys.")


@command.command()
@click.argument("name")
@_models
@_team
@_all_teams
@click.option("--no-team", is_flag=True, help="Let it reach only the models that have no team.")
@_rate
@_expires
@click.option(
    "--lift",
    type=click.Choice(["models", "rate", "expiry"]),
    multiple=True,
    help="Take this limit away; repeatable.",
)
def edit(
    name: str,
    models: tuple[str, ...],
    team: str | None,
    all_teams: bool,
    no_team: bool,
    rate: int | None,
    expires: datetime | None,
    lift: tuple[str, ...],
) -> None:
    """Change the limits that are named. The key itself stays the same.

    \b
    Example:
      batchline key edit shop --rate 200 --lift expiry
    """
    none: dict[str, Any] = {
        "models": ("models", ()),
        "rate": ("rate", None),
        "expiry": ("expires_at", None),
    }
    changes = dict(none[limit] for limit in lift)
    changes |= _records.given(models=models or None, rate=rate, expires_at=expires)
    if bool(team) + all_teams + no_team > 1:
        raise click.UsageError("give only one of --team, --all-teams and --no-team")
    if team or all_teams or no_team:
        changes |= {"team": team, "all_teams": all_teams}
    open_registry().edit_key(name, **changes)


@command.command()
@click.argument("name")
@click.option(
    "--grace",
    type=click.IntRange(min=0),
    metavar="HOURS",
    help="How long the old secret goes on working; 0 ends it at once. By default 24.",
)
def rotate(name: str, grace: int | None) -> None:
    """Print a new secret for the key NAME, which keeps its limits, stored results and jobs.

    \b
    Example:
      batchline key rotate shop --grace 48
    """
    rotated = open_registry().rotate_key(name, **_records.given(grace_hours=grace))
    click.echo(rotated["key"])
    ends = [old["valid_until"] for old in rotated["old_secrets"]]
    click.echo(
        f"the old secret works until {ends[-1]}" if ends else "the old secret ended", err=True
    )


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
