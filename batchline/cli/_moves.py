"""Defines the options and the exit status of the commands that change an alias."""

from collections.abc import Mapping
from typing import Any

import click

AWAITING_APPROVAL = 3

reason = click.option("--reason", default="", metavar="TEXT", help="Why, for the history.")
allow_breaking = click.option(
    "--allow-breaking", is_flag=True, help="Accept a signature that breaks the alias's callers."
)


def require_live(move: Mapping[str, Any]) -> None:
    """Exit with 3 if the move awaits approval, so that no script takes it for live."""
    if move["status"] == "awaiting":
        click.echo(
            f"{move['model']}@{move['alias']} is protected, so this awaits a second person: "
            f"batchline alias approve {move['model']} {move['id']}",
            err=True,
        )
        raise SystemExit(AWAITING_APPROVAL)
