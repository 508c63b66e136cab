"""Defines `batchline canary`, which starts, shows and stops an alias's canary."""

from typing import Any

import click

from batchline.cli import _challengers, _monitoring, _moves
from batchline.cli._registry import open_registry


@click.group("canary")
def command() -> None:
    """Let another version answer a share of an alias's requests.

    \b
    Example:
      batchline canary set iris live 2 --percent 10
    """


@command.command("set")
@click.argument("name")
@click.argument("alias")
@_challengers.version
@click.option("--percent", type=float, metavar="N", help="Its share of requests; 5 at first.")
@click.option(
    "--max-error-percent",
    type=float,
    metavar="N",
    help="Roll back if more of its valid items fail; 5 at first.",
)
@click.option(
    "--max-p95-ms",
    type=float,
    metavar="N",
    help="Roll back if over 5% of its requests take longer; 0, as at first, is no limit.",
)
@click.option(
    "--min-requests", type=int, metavar="N", help="Roll back only after N requests; 50 at first."
)
@_moves.allow_breaking
@_moves.reason
@_moves.dry_run
def set_(name: str, alias: str, version: int, **options: Any) -> None:
    """Make VERSION the canary of ALIAS, once it has passed the promotion gate.

    Run it again to change the share or a limit; what you leave out stays as it is.

    \b
    Example:
      batchline canary set iris live 2 --percent 10 --max-p95-ms 200
    """
    _challengers.start("canary", name, alias, version, options)


@command.command()
@click.argument("name")
@click.argument("alias")
@_monitoring.json_option
def show(name: str, alias: str, as_json: bool) -> None:
    """Print the canary of ALIAS, and how its requests went beside the champion's.

    \b
    Example:
      batchline canary show iris live
    """
    found = open_registry().challenger(name, alias, "canary")
    _monitoring.show(found, as_json, _challengers.print_challenger)


@command.command()
@click.argument("name")
@click.argument("alias")
@_moves.reason
def stop(name: str, alias: str, reason: str) -> None:
    """Send all requests to the version that ALIAS points at again.

    \b
    Example:
      batchline canary stop iris live
    """
    open_registry().stop_challenger(name, alias, "canary", reason)
