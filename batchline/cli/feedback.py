"""Defines `batchline feedback`, which sends a file of true labels."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from batchline.cli._monitoring import json_option, read, show
from batchline.cli._tables import printable, with_flags
from batchline.core.errors import BadRequest

_FORMATS = click.Choice(["csv", "excel", "parquet", "jsonl", "npz"])


@click.command("feedback")
@click.argument("name")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--label", metavar="COLUMN", help="The column of labels, if it is not `label`.")
@click.option("--sheet", metavar="NAME", help="The file's sheet, if several have data.")
@click.option("--encoding", metavar="NAME", help="The file's, if it is not UTF-8.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The file's decimal mark.")
@click.option("--input-format", type=_FORMATS, help="If the file's name does not show it.")
@json_option
def command(name: str, file: Path, as_json: bool, **options: Any) -> None:
    """Send the true labels of NAME's logged items. It exits with 1 if any row fails.

    FILE is a table with the columns request_id, id and label. One of the ids is enough if it tells
    the item. A later label replaces an earlier one.

    \b
    Example:
      batchline feedback churn outcomes.csv --label left
    """
    from batchline.client.feedback import feedback_file

    def local() -> Any:
        from batchline.codecs.files.folders import as_one_file
        from batchline.core.names import parse_ref
        from inference.quality.feedback.label_files import take_file
        from registry.versions.resolve import find_model

        with as_one_file(file) as one:
            return take_file(find_model(parse_ref(name).model), one, one.name, options)

    try:
        reply = read(partial(feedback_file, **options), local, name, file)
    except BadRequest as error:
        raise BadRequest(with_flags(error.message), error.path) from error
    show(reply, as_json, _print)
    if reply["failed"]:
        raise SystemExit(1)


def _print(reply: Any) -> None:
    for note in reply["notes"]:
        click.echo(f"note: {printable(note)}", err=True)
    for failure in reply["failures"]:
        click.echo(f"row {failure['row']}: {printable(failure['message'])}", err=True)
    click.echo(
        f"Of {reply['rows']:,} rows, {reply['accepted']:,} were accepted, {reply['empty']:,} had "
        f"no label and {reply['failed']:,} failed. `batchline quality {reply['model']}` shows "
        "how many match a logged item."
    )
