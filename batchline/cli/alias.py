"""Defines `batchline alias`, which moves and protects aliases and lists their history."""

from datetime import datetime
from typing import Any

import click

from batchline.cli import _moves, _records, _requirements
from batchline.cli._records import NUMBER, given, show
from batchline.cli._registry import open_registry

_expect = click.option(
    "--expect",
    "expected_version",
    type=click.IntRange(0, 999_999_999),
    metavar="N",
    help="Only if the alias is now at version N; 0 if it must not exist.",
)
_comment = click.option("--comment", default="", metavar="TEXT", help="Why, for the history.")


@click.group("alias")
def command() -> None:
    """Move aliases, guard them, and read their history.

    \b
    Example:
      batchline alias set iris live 2
    """


for each in _requirements.COMMANDS:
    command.add_command(each)


@command.command("set")
@click.argument("name")
@click.argument("alias")
@click.argument("version", type=NUMBER)
@_moves.reason
@_moves.allow_breaking
@_expect
@_moves.dry_run
def set_(name: str, alias: str, version: int, dry_run: bool, **options: Any) -> None:
    """Move ALIAS of the model NAME to VERSION, once that has passed the gate.

    Exits with 3 if the alias is protected, and the move awaits approval.

    \b
    Example:
      batchline alias set iris live 2 --reason "retrained on May's data"
    """
    registry = open_registry()
    warning = registry.version(name, version)["warning"]
    _moves.announce(registry, name, alias, "move", dry_run, version)
    if warning:
        click.echo(f"waiting: {warning}", err=True)
    _report(registry.set_alias(name, alias, version, **given(**options)))


@command.command()
@click.argument("name")
@click.argument("alias")
@_moves.reason
@_expect
@_moves.dry_run
def rollback(name: str, alias: str, dry_run: bool, **options: Any) -> None:
    """Undo the latest move of ALIAS. Run it again to go further back.

    \b
    Example:
      batchline alias rollback iris live
    """
    registry = open_registry()
    _moves.announce(registry, name, alias, "rollback", dry_run)
    _report(registry.roll_back(name, alias, **given(**options)))


@command.command()
@click.argument("name")
@click.argument("alias")
@_moves.reason
@_moves.dry_run
def remove(name: str, alias: str, reason: str, dry_run: bool) -> None:
    """Take ALIAS away. Its callers get 404, its canary and shadow end, and its history stays.

    \b
    Example:
      batchline alias remove iris staging
    """
    registry = open_registry()
    _moves.announce(registry, name, alias, "remove", dry_run)
    registry.remove_alias(name, alias, reason)
    click.echo(f"removed {name}@{alias}", err=True)


@command.command("list")
@click.argument("name")
@click.option(
    "--at", type=_records.Time(), metavar="TIME", help="As they were at 2030-01-31T12:00:00, UTC."
)
@_records.as_json
def list_(name: str, at: datetime | None, as_json: bool) -> None:
    """List the aliases of the model NAME.

    \b
    Example:
      batchline alias list iris --at 2030-01-31T12:00:00
    """
    show(open_registry().aliases(name, at), "alias version protected", as_json, "No aliases.")


@command.command()
@click.argument("name")
@click.argument("alias", default="")
@click.option("--status", default="", metavar="S", help="Only these, such as awaiting or failed.")
@click.option("--deleted", is_flag=True, help="Those of deleted models that had this name.")
@_records.as_json
def history(name: str, alias: str, status: str, deleted: bool, as_json: bool) -> None:
    """List what happened to ALIAS, or to all aliases of NAME, newest first.

    \b
    Example:
      batchline alias history iris --status awaiting
    """
    fields = "id created_at alias summary status requested_by decided_by reason comment error"
    show(open_registry().moves(name, alias, status, deleted), fields, as_json, "No moves.")


@command.command()
@click.argument("name")
@click.argument("alias")
@_moves.reason
@_moves.dry_run
def protect(name: str, alias: str, reason: str, dry_run: bool) -> None:
    """Make moves of ALIAS need a second person's approval. So does undoing this.

    \b
    Example:
      batchline alias protect iris live
    """
    registry = open_registry()
    _moves.announce(registry, name, alias, "protect", dry_run)
    registry.protect(name, alias, reason)
    click.echo(f"protected {name}@{alias}", err=True)


@command.command()
@click.argument("name")
@click.argument("alias")
@_moves.reason
@_moves.dry_run
def pin(name: str, alias: str, reason: str, dry_run: bool) -> None:
    """Make the protected ALIAS pin its pipelines' steps, so that they follow no alias.

    \b
    Example:
      batchline alias pin screening live
    """
    registry = open_registry()
    _moves.announce(registry, name, alias, "pin", dry_run)
    registry.pin_steps(name, alias, reason)
    click.echo(f"pinned the steps of {name}@{alias}", err=True)


@command.command()
@click.argument("name")
@click.argument("alias")
@_moves.reason
def unprotect(name: str, alias: str, reason: str) -> None:
    """Ask for the protection of ALIAS to be lifted. Exits with 3, since that awaits approval.

    \b
    Example:
      batchline alias unprotect iris live
    """
    _moves.require_live(open_registry().unprotect(name, alias, reason))


@command.command()
@click.argument("name")
@click.argument("move", type=NUMBER)
@_comment
def approve(name: str, move: int, comment: str) -> None:
    """Approve someone else's MOVE, an id in the history, and wait until it is live.

    \b
    Example:
      batchline alias approve iris 12
    """
    _report(open_registry().decide(name, move, "approve", comment))


@command.command()
@click.argument("name")
@click.argument("move", type=NUMBER)
@_comment
def reject(name: str, move: int, comment: str) -> None:
    """Reject a MOVE that awaits approval.

    \b
    Example:
      batchline alias reject iris 12 --comment "not before Monday"
    """
    open_registry().decide(name, move, "reject", comment)
    click.echo(f"rejected move {move}", err=True)


@command.command()
@click.argument("name")
@click.argument("move", type=NUMBER)
@_comment
def withdraw(name: str, move: int, comment: str) -> None:
    """Take back your own MOVE before it goes live.

    \b
    Example:
      batchline alias withdraw iris 12
    """
    open_registry().decide(name, move, "withdraw", comment)
    click.echo(f"withdrew move {move}", err=True)


def _report(move: dict[str, Any]) -> None:
    _moves.require_live(move)
    click.echo(f"{move['model']}@{move['version']}")
