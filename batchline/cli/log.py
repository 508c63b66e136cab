"""Defines `batchline log`, which describes the prediction log, exports it and deletes from it."""

import getpass
from functools import partial
from pathlib import Path
from typing import Any

import click

from batchline.cli import _records
from batchline.cli._monitoring import read


@click.group("log")
def command() -> None:
    """Work with the prediction log: the inputs and outputs that a model has served.

    What a model prints is in `batchline logs`. One request is in `batchline lookup`.

    \b
    Example:
      echo 'log: {percent: 100, keep_days: 30}' | batchline version edit iris 1 --config -
      batchline log export iris -o served.parquet
    """


@command.command()
@click.argument("name")
@_records.as_json
def status(name: str, as_json: bool) -> None:
    """Show what each version of the model NAME logs, keeps and has dropped.

    \b
    Example:
      batchline log status iris
    """
    from batchline.client.prediction_log import log_status

    def local() -> Any:
        from inference.quality.log.status import status
        from registry.versions.resolve import find_model

        return status(find_model(name))["versions"]

    fields = "version percent keep_days exclude rows size first_time last_time dropped"
    _records.show(read(log_status, local, name), fields, as_json, f"No version of {name} logs.")


@command.command()
@click.argument("name")
@click.option(
    "-o",
    "--output",
    "path",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write: .parquet, .csv or .jsonl.",
)
@click.option("--version", type=_records.NUMBER, metavar="N", help="Only this version's rows.")
@click.option("--since", type=_records.Time(), metavar="TIME", help="From this date or time, UTC.")
@click.option("--until", type=_records.Time(), metavar="TIME", help="Until just before this one.")
@click.option(
    "--source",
    type=click.Choice(["live", "stored", "step", "shadow"]),
    help="Only rows of this source. By default, all but a shadow's.",
)
@click.option("--status", type=click.Choice(["ok", "error"]), help="Only rows that ended so.")
def export(name: str, path: Path, **selection: Any) -> None:
    """Write a period of the log of the model NAME as one table.

    \b
    Example:
      batchline log export iris -o march.parquet --since 2025-03-01 --until 2025-04-01
      batchline predict iris@2 march.parquet -o replayed.parquet --keep request_id
    """
    from batchline.client.prediction_log import export_log, format_of, write_whole

    form: Any = format_of(path)
    if not path.parent.is_dir():
        raise click.BadParameter(f"no folder {path.parent}", param_hint="-o")

    def local() -> Path:
        from inference.quality.log.export import Selection, export
        from registry.versions.resolve import find_model

        return write_whole(path, export(find_model(name), form, Selection(**selection)))

    read(partial(export_log, **selection), local, name, path)
    click.echo(f"wrote {path}", err=True)


@command.command()
@click.argument("name")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
def delete(name: str, ids: tuple[str, ...]) -> None:
    """Remove rows from the log of the model NAME for good, with their labels.

    Each ID is a request's id, or an item's own id, which names that item in every request.

    \b
    Example:
      batchline log delete iris 5f0c9b7e2d1a4c68b3e7f4a1d2c0986e customer-1042
    """
    from batchline.client.prediction_log import delete_from_log

    def local() -> int:
        from inference.quality.log.erasure import erase
        from registry.versions.resolve import find_model

        return erase(find_model(name), ids, getpass.getuser())["rows"]

    rows = read(delete_from_log, local, name, ids)
    click.echo(f"deleted {rows:,} row{'s' * (rows != 1)}", err=True)
