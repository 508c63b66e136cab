"""Defines `batchline shadow`, which starts, shows and stops an alias's shadow."""

from typing import Any

import click

from batchline.cli import _challengers, _monitoring, _moves
from batchline.cli._registry import open_registry


@click.group("shadow")
def command() -> None:
    """Send another version copies of an alias's items, to compare the two.

    \b
    Example:
      batchline shadow set iris live 2
    """


@command.command("set")
@click.argument("name")
@click.argument("alias")
@_challengers.version
@click.option(
    "--percent", type=float, metavar="N", help="The share of requests to copy; 10 at first."
)
@click.option(
    "--keep-inputs-hours",
    type=float,
    metavar="N",
    help="Keep the inputs of the items that differ most, for up to 168 hours; 0 at first.",
)
@_moves.reason
@_moves.dry_run
def set_(name: str, alias: str, version: int, **options: Any) -> None:
    """Make VERSION the shadow of ALIAS, once it is warm. Its results reach no caller.

    Run it again to change an option; what you leave out stays as it is.

    \b
    Example:
      batchline shadow set iris live 2 --percent 25
    """
    _challengers.start("shadow", name, alias, version, options)


@command.command()
@click.argument("name")
@click.argument("alias")
@_monitoring.json_option
def show(name: str, alias: str, as_json: bool) -> None:
    """Print the shadow of ALIAS. `batchline compare` prints what it has found.

    \b
    Example:
      batchline shadow show iris live
    """
    found = open_registry().challenger(name, alias, "shadow")
    _monitoring.show(found, as_json, _challengers.print_challenger)


@command.command()
@click.argument("name")
@click.argument("alias")
@_moves.reason
def stop(name: str, alias: str, reason: str) -> None:
    """Copy no more items. The comparison stays.

    \b
    Example:
      batchline shadow stop iris live
    """
    open_registry().stop_challenger(name, alias, "shadow", reason)
