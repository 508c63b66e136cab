"""Defines `batchline traffic`, which shows recent traffic and problems."""

from typing import Any

import click

from batchline.cli._monitoring import json_option, read, show
from batchline.cli._tables import printable, table
from batchline.core.formatting import amount, duration, percent

_HEADS = ("ITEMS/S", "ERRORS", "P50", "P95", "P99", "QUEUE P95", "COMPUTE P95", "BATCH")


@click.command("traffic")
@click.argument("name", required=False)
@click.option(
    "--period",
    type=click.Choice(["hour", "day", "week"]),
    default="hour",
    show_default=True,
    help="How far back to show NAME.",
)
@click.option("--version", type=click.IntRange(min=1), metavar="N", help="Only this one of NAME's.")
@json_option
def command(name: str | None, period: Any, version: int | None, as_json: bool) -> None:
    """Show the problems and every model's recent traffic, or NAME's traffic over time.

    \b
    Example:
      batchline traffic iris --period day
    """
    from batchline.client import reports

    def local() -> Any:
        from inference.observability import overview, traffic
        from registry.versions.resolve import find_model

        return (
            traffic.series(find_model(name).name, period, version) if name else overview.overview()
        )

    found = read(reports.traffic, local, name, period, version)
    show(found, as_json, _print_series if name else _print_overview)


def _print_overview(overview: Any) -> None:
    for problem in overview["problems"]:
        place = f"{problem['model']}: " if problem["model"] else ""
        click.echo(f"Problem: {place}{printable(problem['message'])}")
    rows = []
    for model in overview["models"]:
        name, live, versions = model["name"], model["live"], model["by_version"]
        rows.append((name, live or "", *_figures(model["traffic"]), model["queued_items"]))
        if [each["version"] for each in versions] != [live]:
            rows += [(f"{name}@{each['version']}", "", *_figures(each), "") for each in versions]
    table(("MODEL", "LIVE", *_HEADS, "QUEUED"), rows, "No models.")


def _print_series(series: Any) -> None:
    points = [point for point in series["points"] if point["items"] or point["batch_size"]]
    rows = [(point["time"], *_figures(point)) for point in points]
    table(("TIME", *_HEADS), rows, f"No traffic in the last {series['period']}.")
    if rows:
        click.echo()
        versions = [(each["version"], *_figures(each)) for each in series["by_version"]]
        table(("VERSION", *_HEADS), versions, "")


def _figures(traffic: Any) -> tuple[str, ...]:
    return (
        amount(traffic["items_per_second"]),
        percent(traffic["error_rate"]),
        *(duration(traffic["latency"][f"p{share}_ms"]) for share in (50, 95, 99)),
        duration(traffic["queue"]["p95_ms"]),
        duration(traffic["compute"]["p95_ms"]),
        amount(traffic["batch_size"]),
    )
