"""Defines `batchline drift`, which compares a version's log with its reference."""

from datetime import datetime
from typing import Any

import click

from batchline.cli import _records
from batchline.cli._drift import open_drift
from batchline.cli._monitoring import json_option, show
from batchline.cli._tables import printable, table
from batchline.core.formatting import NOTHING

_MAX_LISTED = 50


@click.command("drift")
@click.argument("ref")
@click.option("--since", type=_records.Time(), metavar="TIME", help="By default a day ago. In UTC.")
@click.option("--until", type=_records.Time(), metavar="TIME", help="By default now.")
@click.option("--details", is_flag=True, help="With --json, add distributions and hourly scores.")
@json_option
def command(
    ref: str, since: datetime | None, until: datetime | None, details: bool, as_json: bool
) -> None:
    """Show how far the logged inputs and outputs of REF have moved from its reference.

    The reference is the example given at registration, or what `batchline reference set` gave it.
    A score of 0.2 is a small shift, 0.5 a medium one and 0.8 a large one.

    \b
    Example:
      batchline drift churn --since 2026-03-01
    """
    show(open_drift().drift(ref, since, until, details), as_json, _print)


def _print(report: Any) -> None:
    columns = sorted(report["columns"], key=lambda c: (not c["drifted"], -(c["score"] or 0)))
    if report["status"] != "too_few_rows":
        rows = [
            (
                c["name"],
                c["side"],
                *(NOTHING if c[key] is None else f"{c[key]:.2f}" for key in ("score", "threshold")),
                f"yes: {c['aspect']}" if c["drifted"] else "no",
                c["note"],
            )
            for c in columns[:_MAX_LISTED]
        ]
        table(("COLUMN", "SIDE", "SCORE", "THRESHOLD", "DRIFTED", "NOTE"), rows, "")
        if more := len(columns[_MAX_LISTED:]):
            click.echo(f"And {more:,} more, which --json lists.")
        since = report["since"][:16].replace("T", " ")
        drifted = sum(column["drifted"] for column in columns)
        click.echo(
            f"\n{report['model']}@{report['version']}: {drifted} of {len(columns)} columns "
            f"drifted, in {report['rows']:,} rows since {since} UTC."
        )
    for note in report["notes"]:
        click.echo(printable(note))
