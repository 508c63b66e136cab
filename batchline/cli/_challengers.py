"""Starts and prints challengers, for `batchline canary` and `batchline shadow`."""

from collections.abc import Mapping
from typing import Any

import click

from batchline.cli._moves import announce, require_live
from batchline.cli._registry import open_registry
from batchline.cli._tables import table
from batchline.core.formatting import duration

version = click.argument("version", type=click.IntRange(1, 999_999_999))


def start(kind: str, name: str, alias: str, version: int, options: dict[str, Any]) -> None:
    """Start or change a challenger. Options that are None keep their present values."""
    from batchline.client.challengers import set_challenger

    registry = open_registry()
    announce(registry, name, alias, kind, options.pop("dry_run"), version)
    require_live(set_challenger(registry, name, alias, kind, version, **options))
    click.echo(f"{name}@{version}")


def print_challenger(found: Mapping[str, Any]) -> None:
    click.echo("{model}@{version} is the {kind} of {model}@{alias}".format_map(found))
    lines = {"champion": found["champion"], **found["terms"]}
    lines |= {f"recent {measure}": count for measure, count in (found["recent"] or {}).items()}
    for label, value in lines.items():
        click.echo(f"  {label.replace('_', ' '):<19}{'none' if value is None else f'{value:.10g}'}")
    if arms := found.get("arms"):
        click.echo(f"\nSince {found['changed_at']}:")
        headings = ("VERSION", "REQUESTS", "REFUSED", "ITEMS", "FAILED", "P50", "P95")
        table(headings, [_arm(arms["champion"]), _arm(arms["canary"])], "")


def _arm(arm: Mapping[str, Any]) -> tuple[object, ...]:
    refused, errors = (
        ", ".join(f"{count} {code}" for code, count in arm[name].items()) or "0"
        for name in ("refused", "errors")
    )
    times = duration(arm["p50_ms"]), duration(arm["p95_ms"])
    return arm["version"], arm["requests"], refused, arm["items"], errors, *times
