"""Defines `batchline logs`, which prints a version's log."""

import json
import time
from contextlib import suppress
from typing import Any

import click

from batchline.cli._registry import open_registry
from batchline.core.errors import Unavailable
from batchline.core.formatting import plain_text
from batchline.core.names import parse_ref

_FOLLOW_SECONDS = 0.5


@click.command("logs")
@click.argument("ref")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new lines, until Ctrl-C.")
@click.option("-n", "--limit", type=click.IntRange(1, 2000), metavar="N", help="The last N lines.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each line.")
def command(ref: str, follow: bool, limit: int | None, as_json: bool) -> None:
    """Print what a version printed or logged while it was built, loaded or run.

    REF is NAME, NAME@ALIAS or NAME@N. With --follow, the command stays with one version when its
    alias moves.

    \b
    Example:
      batchline logs iris@2 --follow
    """
    name, target = parse_ref(ref)
    registry = open_registry()
    log = registry.logs(name, target, limit=limit)
    _print(log["lines"], as_json)
    if not log["lines"]:
        click.echo(f"The log of {name}@{log['version']} is empty.", err=True)
    with suppress(KeyboardInterrupt):
        while follow:
            time.sleep(_FOLLOW_SECONDS)
            # Workers keep their lines through an outage, so the command waits for its end.
            with suppress(Unavailable):
                log = registry.logs(name, log["version"], after=log["cursor"])
                _print(log["lines"], as_json)


def _print(lines: list[dict[str, Any]], as_json: bool) -> None:
    for line in lines:
        text = plain_text(f"{line['time']} {line['host']}  {line['text']}")
        click.echo(json.dumps(line) if as_json else text)
