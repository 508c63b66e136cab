"""Defines the options that `up` and `serve` share."""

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
