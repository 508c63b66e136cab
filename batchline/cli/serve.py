"""Defines `batchline serve`, which runs the web tier alone."""

import click

from batchline.cli import _options, setup_django
from batchline.core.system.startup import importing


@click.command("serve")
@_options.host
@_options.port
@_options.grpc_port
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    metavar="N",
    help="Web processes that share the port. With several, one that dies is restarted.",
)
# How a supervisor hands its listening socket to a child.
@click.option("--fd", type=int, hidden=True)
def command(host: str, port: int, grpc_port: int | None, processes: int, fd: int | None) -> None:
    """Run the web tier alone: the APIs and the admin.

    The database must be migrated, and Redis must run. SIGTERM finishes the requests in flight.

    \b
    Example:
      batchline serve --host 0.0.0.0 --port 8000
    """
    import logging
    import os
    import socket

    from batchline.launch.open_files import raise_open_files_limit
    from batchline.launch.ports import check_grpc, listen, local_url

    raise_open_files_limit()
    if fd is None:
        # It opens only when it can answer. Until then a proxy is refused, and tries another.
        listen(host, port).close()
    else:
        os.set_inheritable(fd, False)
    check_grpc(host, grpc_port)
    setup_django()
    from django.conf import settings

    from batchline.launch.preflight import check_services
    from batchline.launch.services import web_services
    from batchline.launch.supervisor import supervise
    from batchline.launch.web import run_web
    from inference.upgrades.compatibility import announced

    check_services()
    if processes == 1:
        with importing():
            import batchline.asgi  # noqa: F401
    listener = listen(host, port) if fd is None else socket.socket(fileno=fd)
    if fd is None:
        logging.getLogger(__name__).info("listening on %s", local_url(listener))
    if processes == 1:
        with announced("web process"):
            run_web(listener, grpc_port)
    else:
        grace = settings.BATCHLINE_SHUTDOWN_SECONDS
        supervise(web_services(listener, grpc_port, processes, grace))
