"""Defines `batchline usage`, which shows use by team and by key."""

from datetime import datetime
from typing import Any

import click

from batchline.cli._monitoring import json_option, read, show
from batchline.cli._tables import table
from batchline.core.formatting import amount

_DAY = click.DateTime(["%Y-%m-%d"])
_HEADS = ("TEAM", "ITEMS", "COMPUTE", "STORED")


@click.command("usage")
@click.argument("name", default="")
@click.option("--since", type=_DAY, metavar="DAY", help="The first day. Default: 30 days in all.")
@click.option("--until", type=_DAY, metavar="DAY", help="The last day, in UTC. Default: today.")
@json_option
def command(name: str, since: datetime | None, until: datetime | None, as_json: bool) -> None:
    """Show items, compute time and stored bytes by team and by key, for all models or for NAME.

    \b
    Example:
      batchline usage --since 2027-01-01 --until 2027-01-31
    """
    from batchline.client import reports

    first, last = (day.date() if day else None for day in (since, until))

    def local() -> Any:
        from inference.usage.report import usage_report

        return usage_report(since=first, until=last, model=name)

    show(read(reports.usage, local, name, first, last), as_json, _print)


def _print(report: Any) -> None:
    click.echo(f"From {report['since']} to {report['until']}, and what is stored now.\n")
    teams = [
        (*_figures(use), _mib(use["job_bytes"]), _mib(use["max_job_bytes"]))
        for use in report["teams"]
    ]
    table((*_HEADS, "JOBS", "CAP"), teams, "Nothing was run, and nothing is stored.")
    if keys := [(use["key"] or "(other)", *_figures(use)) for use in report["keys"]]:
        click.echo()
        table(("KEY", *_HEADS), keys, "")


def _figures(use: Any) -> tuple[str, ...]:
    seconds = f"{amount(use['compute_seconds'])} s"
    return use["team"] or "(none)", amount(use["items"]), seconds, _mib(use["stored_bytes"])


def _mib(size: int | None) -> str:
    return "" if size is None else f"{amount(size / 2**20)} MiB"
