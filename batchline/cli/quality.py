"""Defines `batchline quality`, which shows each version's metrics on the feedback."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from batchline.cli._monitoring import json_option, read, show
from batchline.cli._tables import printable, table, with_flags
from batchline.core.formatting import NOTHING

_COUNTS = ("labelled", "evaluated", "failed", "without_output", "unknown")


@click.command("quality")
@click.argument("name")
@click.option("--by", type=click.Choice(["day", "hour"]), default="day", show_default=True)
@json_option
def command(name: str, by: str, as_json: bool) -> None:
    """Show the metrics of NAME's versions over time, on the logged items that have labels.

    \b
    Example:
      batchline quality churn --by hour
    """
    from batchline.client.feedback import quality

    def local() -> Any:
        from batchline.core.names import parse_ref
        from inference.quality.feedback.describe import describe_quality
        from inference.quality.feedback.refresh import bring_up_to_date
        from registry.versions.resolve import find_model

        bring_up_to_date(model := find_model(parse_ref(name).model))
        return describe_quality(model, may_read_log=True)

    show(read(quality, local, name), as_json, partial(_print, by))


def _print(by: str, quality: Any) -> None:
    counts = quality["labels"]
    if not counts["total"]:
        click.echo(f"{quality['model']} has no labels; `batchline feedback` sends some.")
        return
    click.echo(
        "{total:,} labels: {matched:,} match a logged item, {unmatched:,} match none, and "
        "{ambiguous:,} match several.\n".format(**counts)
    )
    rows = []
    for version in quality["versions"]:
        for period in version[f"{by}s"]:
            time = period["time"][: 10 if by == "day" else 16].replace("T", " ")
            rows.append(((version["version"], time, f"{period['logged']:,}"), period))
        rows.append(((version["version"], "all", f"{version['logged']:,}"), version))
    _table(("VERSION", f"{by.upper()} (UTC)", "LOGGED"), rows)
    for version in quality["versions"]:
        undefined = [f"no {name}: {why}" for name, why in version["undefined"].items()]
        for note in (*version["notes"], *undefined):
            click.echo(f"Version {version['version']}: {printable(with_flags(note))}")
    for one in quality["challengers"]:
        until = f" until {one['until']}" if one["until"] else ""
        canary = f"The canary of {one['alias']}, since {one['since']}{until}:"
        click.echo(f"\n{canary if one['kind'] == 'canary' else 'A shadow, on the same items:'}")
        sides = {"champion": one["champion"], one["kind"]: one["challenger"]}
        _table(("SIDE", "VERSION"), [((role, s["version"]), s) for role, s in sides.items()])
    if odd := quality["odd_labels"]:
        click.echo("\nThe latest labels that have a problem:")
        listed = [[each[n] or "" for n in ("problem", "request_id", "id", "label")] for each in odd]
        table(("PROBLEM", "REQUEST", "ID", "LABEL"), listed, "")


def _table(heads: Sequence[str], rows: list[tuple[Any, Any]]) -> None:
    """Print rows that each have their first cells, and then some items' counts and metrics."""
    counts = [n for n in _COUNTS if n in _COUNTS[:3] or any(items[n] for _, items in rows)]
    metrics = dict.fromkeys(name for _, items in rows for name in items["metrics"])
    cells = [
        (
            *first,
            *(f"{items[name]:,}" for name in counts),
            *(f"{items['metrics'][n]:.4g}" if n in items["metrics"] else NOTHING for n in metrics),
        )
        for first, items in rows
    ]
    table((*heads, *(name.upper() for name in (*counts, *metrics))), cells, "Nothing is logged.")
