"""Defines the options, the notes and the exit status of the commands that change an alias."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from batchline.cli._tables import printable
from batchline.core.errors import NotFound

if TYPE_CHECKING:
    from batchline.client.interfaces import Registry

AWAITING_APPROVAL = 3

reason = click.option("--reason", default="", metavar="TEXT", help="Why, for the history.")
allow_breaking = click.option(
    "--allow-breaking", is_flag=True, help="Accept a signature that breaks the alias's callers."
)
dry_run = click.option("--dry-run", is_flag=True, help="Say what it would do, and do nothing.")


def announce(
    registry: "Registry",
    name: str,
    alias: str,
    action: str,
    dry_run: bool,
    version: int | None = None,
) -> None:
    """Print what an action is about to do. In a dry run, that is the output, and it then exits."""
    try:
        lines = registry.consequences(name, alias, action, version)
    except NotFound:
        if dry_run:
            raise
        # The action itself says what is missing.
        return
    for line in lines:
        click.echo(printable(line), err=not dry_run)
    if dry_run:
        raise SystemExit(0)


def require_live(move: Mapping[str, Any]) -> None:
    """Exit with 3 if the move awaits approval, so that no script takes it for live."""
    if move["status"] == "awaiting":
        click.echo(
            f"{move['model']}@{move['alias']} is protected, so this awaits a second person: "
            f"batchline alias approve {move['model']} {move['id']}",
            err=True,
        )
        raise SystemExit(AWAITING_APPROVAL)
