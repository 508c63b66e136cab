"""Defines `batchline compare`, which prints how a shadow did against its champion."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from batchline.cli._monitoring import json_option, show
from batchline.cli._registry import open_registry
from batchline.cli._tables import printable


@click.command("compare")
@click.argument("name")
@click.argument("champion")
@click.argument("challenger")
@json_option
@click.option("--forget", is_flag=True, help="Delete the comparison and its kept inputs instead.")
def command(name: str, champion: str, challenger: str, as_json: bool, forget: bool) -> None:
    """Print how CHALLENGER, as a shadow, did on the items that CHAMPION answered.

    Each is a version's number or an alias.

    \b
    Example:
      batchline compare iris live 2
    """
    registry = open_registry()
    if forget:
        registry.forget_comparison(name, champion, challenger)
    else:
        show(registry.comparison(name, champion, challenger), as_json, _print)


def _print(found: Mapping[str, Any]) -> None:
    if found["items"] or found["dropped"]:
        click.echo("\n".join(map(printable, _lines(found))))
    else:
        click.echo("no items have been compared; see `batchline shadow set --help`", err=True)


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    yield f"{found['items']} items since {found['since']}; {found['dropped']} dropped"
    for side in (found["champion"], found["challenger"]):
        errors = ", ".join(f"{count} {code}" for code, count in side["errors"].items())
        times = f"; p50 {side['p50_ms']:g} ms, p95 {side['p95_ms']:g} ms" if side["p50_ms"] else ""
        yield f"{found['model']}@{side['version']}: {errors or 'no errors'}{times}"
    if labels := found["labels"]:
        yield f"labels agree on {labels['agreement_percent']:.4g}%, by {labels['output']}"
    for output in found["outputs"]:
        line = f"{output['name']}: {output['identical_percent']:.4g}% identical"
        if output["largest_difference"]:
            line += f"; differs by {output['mean_difference']:.3g} on average"
            line += f" and {output['largest_difference']:.3g} at most"
        if output["unmeasured"]:
            line += f"; {output['unmeasured']} differ by no number"
        yield line
    for kind, title in (("differing", "Differ most"), ("failing", "Only the challenger failed")):
        yield from ["", title] if found[kind] else []
        for case in found[kind]:
            yield f"  request {case['request_id']}, item {case['index']}"
            for side in ("champion", "challenger"):
                outputs = [f"{name}={text}" for name, text in (case[side] or {}).items()]
                yield f"    @{found[side]['version']} {' '.join(outputs) or case['error']}"
