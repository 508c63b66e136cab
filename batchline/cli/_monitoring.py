"""Reads and prints reports, such as traffic and failures, for the commands that show them."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import click

from batchline.cli import setup_django

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")


def read(path: list[str], local: Callable[[], Any], **query: object) -> Any:
    """Get `path` from the server that BATCHLINE_URL names, or else call `local` on this home."""
    from batchline.client.connection import Connection
    from batchline.store.connection import REDIS_ERRORS, unavailable

    if remote := Connection.from_environment():
        given = {name: value for name, value in query.items() if value}
        return remote.call("GET", "/".join(quote(part, safe="") for part in path), params=given)
    setup_django()
    try:
        return local()
    except REDIS_ERRORS as error:
        raise unavailable(error) from error


def show(data: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    if as_json:
        click.echo(json.dumps(data, indent=2))
    else:
        print_text(data)


def cause(fault: Any) -> str:
    return f"{fault['path']}: {fault['message']}" if fault["path"] else str(fault["message"])
