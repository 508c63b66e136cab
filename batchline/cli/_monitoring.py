"""Reads and prints reports, such as traffic and failures, for the commands that show them."""

import json
from collections.abc import Callable
from typing import Any

import click

from batchline.cli import setup_django

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")


def read(remote: Callable[..., Any], local: Callable[[], Any], *arguments: object) -> Any:
    """Call `remote` on the server that BATCHLINE_URL names, or else `local` on this home.

    `remote` is one of `batchline.client.reports`, and gets the `arguments`.
    """
    from batchline.client.connection import Connection
    from batchline.client.management import RemoteRegistry
    from batchline.store.connection import REDIS_ERRORS, unavailable

    if connection := Connection.from_environment():
        return remote(RemoteRegistry(connection), *arguments)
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
