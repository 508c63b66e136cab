"""Defines `batchline lookup`, which shows what is known of one request."""

import json
from typing import Any

import click

from batchline.cli._monitoring import cause, json_option, read, show
from batchline.cli._tables import printable, table


@click.command("lookup")
@click.argument("request_id", metavar="ID")
@json_option
def command(request_id: str, as_json: bool) -> None:
    """Show what is known of the request ID: its version, its key, and why items failed.

    Its inputs and outputs are shown too, if they are in a prediction log that you may read. ID may
    then be an item's own id.

    \b
    Example:
      batchline lookup 5f0c9b7e2d1a4c68b3e7f4a1d2c0986e
    """
    from batchline.client import reports

    def local() -> Any:
        from inference.observability.failed_items import look_up

        return look_up(request_id, in_log=True)

    show(read(reports.lookup, local, request_id), as_json, _print)


def _print(record: Any) -> None:
    line = "{model}@{version}, sent by {key}: {status}"
    line += ", with {pending} of {items} items left" if record["pending"] else ""
    click.echo(printable(line.format(**record)))
    # An older server has no such field.
    for item in record.get("logged", ()):
        _print_item(item)
    if record.get("more_logged"):
        click.echo("There are more; `batchline log export` has them all.")
    if record.get("logged") and not record["errors"]:
        return
    rows = [
        (fault["items"], " ".join(map(str, fault["indexes"])), fault["code"], cause(fault))
        for fault in record["errors"]
    ]
    table(("ITEMS", "FIRST INDEXES", "CODE", "CAUSE"), rows, "No item failed.")


def _print_item(item: Any) -> None:
    line = "item {id} of {request_id}, at {time}: {model}@{version}, {source}"
    click.echo(printable((line + (" {step} of {pipeline}" if item["step"] else "")).format(**item)))
    for name in ("parameters", "inputs", "outputs", "error_code", "error"):
        if item[name]:
            click.echo(printable(f"  {name}: {json.dumps(item[name], ensure_ascii=False)}"))
