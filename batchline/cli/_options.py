"""Defines the options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

host = click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on; 0.0.0.0 lets other machines in.",
)
port = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    metavar="N",
    help="The HTTP port; 0 takes a free one.",
)
grpc_port = click.option(
    "--grpc-port",
    type=click.IntRange(1, 65535),
    metavar="N",
    help="Also serve the Open Inference Protocol over gRPC. Needs the grpc extra.",
)


def reading(what: str) -> Callable[[Any], Any]:
    """Return a decorator that adds the options for reading a table. Their help calls it `what`."""
    marks, orders = click.Choice([".", ","]), click.Choice(["dmy", "mdy", "ymd"])
    options = [
        click.option("--sheet", metavar="NAME", help=f"The {what}'s sheet, if several have data."),
        click.option("--encoding", metavar="NAME", help=f"The {what}'s, if it is not UTF-8."),
        click.option("--decimal", type=marks, help=f"The {what}'s decimal mark."),
        click.option("--date-order", type=orders, help=f"Of the {what}'s dates."),
    ]

    def add(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add
