"""Defines `batchline optimize`, which converts a version to a faster form and proves it."""

import json
from functools import partial
from pathlib import Path

import click

from batchline.cli import _options, _records
from batchline.cli._registry import open_registry
from batchline.cli._tables import printable, table, with_flags
from batchline.core.errors import BatchlineError


@click.command("optimize")
@click.argument("ref")
@click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="Real rows to check each candidate on. The server deletes its copy afterwards.",
)
@click.option(
    "--allow-loss", is_flag=True, help="Also try INT8, FP16 and BF16, and accept a small loss."
)
@_options.reading("data")
@_records.as_json
def command(
    ref: str, data: Path | None, allow_loss: bool, as_json: bool, **reading: str | None
) -> None:
    """Convert the version REF to faster forms, and register the best as a new version.

    A worker checks each candidate against the original, and measures both. No alias moves. If
    nothing is faster, no version is made.

    \b
    Example:
      batchline optimize churn --data test.csv
      batchline optimize embedder@2 --data sentences.csv --allow-loss
    """
    import msgspec

    from batchline.client.optimizing import optimize
    from batchline.core.optimization import HEADS, OptimizationReport

    say = partial(click.echo, err=True)
    try:
        found = optimize(
            open_registry(), ref, data=data, allow_loss=allow_loss, progress=say, **reading
        )
    except BatchlineError as error:
        raise BatchlineError(with_flags(str(error))) from None
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    report = msgspec.convert(found["report"], OptimizationReport)
    if report.candidates:
        table([head.upper() for head in HEADS], [each.cells() for each in report.candidates], "")
        click.echo()
    for line in (*report.remarks(), report.summary):
        click.echo(printable(line))
    if number := found["version"]:
        name = found["model"]
        click.echo(f"It is {name}@{number}. To serve it: batchline alias set {name} live {number}")
