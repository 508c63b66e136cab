"""Defines `batchline reference`, which manages what a version's log is compared with."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from batchline.cli import _options
from batchline.cli._drift import open_drift
from batchline.cli._monitoring import json_option, show
from batchline.cli._tables import printable, with_flags
from batchline.core.errors import BatchlineError


@click.group("reference")
def command() -> None:
    """Set or show the data that `batchline drift` compares a version's log with.

    \b
    Example:
      batchline reference set churn test.csv
    """


@command.command("set")
@click.argument("ref")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--columns", default="", metavar="A,B", help="Those that fill a vector, in its order."
)
@_options.reading("file")
@json_option
def set_(ref: str, file: Path, columns: str, as_json: bool, **reading: str | None) -> None:
    """Run FILE through the version REF, and keep the statistics of its inputs and outputs.

    No row is kept. Use rows that the model was not trained on: it answers those that it has seen
    more surely than it will answer callers.

    \b
    Example:
      batchline reference set churn@3 test.csv
    """
    from batchline.client.drift import upload_and_wait
    from batchline.codecs.files.folders import as_one_file

    options = reading | {"columns": [name for name in columns.split(",") if name]}
    try:
        with as_one_file(file) as one:
            found = upload_and_wait(open_drift(), ref, one, options, partial(click.echo, err=True))
    except BatchlineError as error:
        raise BatchlineError(with_flags(str(error))) from None
    show(found, as_json, _print)


@command.command("show")
@click.argument("ref")
@json_option
def show_(ref: str, as_json: bool) -> None:
    """Say what the version REF is compared with.

    \b
    Example:
      batchline reference show churn
    """
    show(open_drift().reference(ref), as_json, _print)


@command.command()
@click.argument("ref")
@click.argument("columns", nargs=-1)
def ignore(ref: str, columns: tuple[str, ...]) -> None:
    """Never count COLUMNS as drifted. They replace those named before; name none to clear them.

    \b
    Example:
      batchline reference ignore churn month hour
    """
    _print(open_drift().ignore(ref, columns))


@command.command()
@click.argument("ref")
def remove(ref: str) -> None:
    """Delete the statistics of the file that was set, so that the example counts again.

    \b
    Example:
      batchline reference remove churn@3
    """
    (service := open_drift()).remove(ref)
    _print(service.reference(ref))


def _print(found: Any) -> None:
    ref = f"{found['model']}@{found['version']}"
    if not found["source"]:
        click.echo(f"{ref} has no reference data. To set it: batchline reference set {ref} FILE")
        return
    sides = " and ".join(side for side in ("inputs", "outputs") if found[side])
    source = printable(found["name"]) or "its example"
    click.echo(f"{ref} is compared with the {sides} of {source}: {found['rows']:,} rows.")
    if found["failed_rows"]:
        click.echo(f"Rows that failed, and so have no outputs in it: {found['failed_rows']:,}.")
    if found["ignored"]:
        click.echo(printable(f"Ignored: {', '.join(found['ignored'])}."))
