"""Defines `batchline up`, which runs Redis, the web server and the workers on one machine."""

import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from typing import TYPE_CHECKING

import click

from batchline.cli import _options
from batchline.core.errors import BatchlineError

if TYPE_CHECKING:
    from batchline.home import Home

# These say where a command acts, not how the server runs.
_NOT_SHARED = ("BATCHLINE_HOME", "BATCHLINE_URL", "BATCHLINE_API_KEY")


@click.command("up")
@_options.host
@_options.port
@_options.grpc_port
@click.option(
    "--workers",
    type=click.IntRange(0, 256),
    metavar="N",
    help="Celery workers, spread over the GPUs. Default: one for each GPU, or one on the CPU.",
)
@click.option(
    "--web-processes",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    metavar="N",
    help="Web processes that share the port.",
)
@click.option("--demo", is_flag=True, help="Register a small model, iris-demo, if it is not there.")
def command(
    host: str, port: int, grpc_port: int | None, workers: int | None, web_processes: int, demo: bool
) -> None:
    """Run everything on this machine.

    Migrates the database, then runs Redis (unless BATCHLINE_REDIS_URL is set), the web server and
    the workers, and restarts any that dies. The first run prints an admin password and an API key.
    Ctrl-C or SIGTERM lets the work in hand finish, then stops them all.

    \b
    Example:
      batchline up --demo
    """
    # Without cached bytecode, each child process would spend seconds compiling the same libraries.
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    import logging.config

    from batchline.home import Home
    from batchline.launch import services
    from batchline.launch.embedded_redis import keep_synced, redis_answers
    from batchline.launch.open_files import raise_open_files_limit
    from batchline.launch.ports import check_grpc, listen, local_url
    from batchline.launch.supervisor import PYTHON, Supervisor
    from batchline.reserve import keep_reserve, release_reserve
    from workers.execution.devices import resolve_devices

    # Until the supervisor takes over, so that a download in progress ends too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise_open_files_limit()
    home = Home.from_environment()
    release_reserve(home)
    with _only_up(home), listen(host, port) as listener:
        # Imported late, or it would read the settings that an earlier `up` shared.
        from batchline import settings

        logging.config.dictConfig(settings.LOGGING)
        check_grpc(host, grpc_port)
        keep_reserve(home)
        devices = [] if workers == 0 else resolve_devices("auto")
        devices = list(islice(cycle(devices), workers or len(devices)))
        redis = services.redis_service(home) if settings.BATCHLINE_OWN_REDIS else None
        with Supervisor() as supervisor:
            if redis:
                supervisor.start(redis)
                supervisor.wait_for_start(lambda: redis_answers(home))
                keep_synced(home)
            migrated, fd = os.pipe()
            options = {"url": local_url(listener), "fd": fd, "workers": len(devices), "demo": demo}
            arguments = [f"--{name}={value}" for name, value in options.items()]
            welcome = supervisor.start_once([*PYTHON, "batchline.cli._welcome", *arguments], fd)
            os.close(fd)
            supervisor.wait_for_start(lambda: select.select([migrated], [], [], 0)[0])
            if not os.read(migrated, 1):
                # The child has printed its error.
                welcome.wait()
                sys.exit(1)
            for service in services.worker_services(devices):
                supervisor.start(service)
            grace = settings.BATCHLINE_SHUTDOWN_SECONDS
            for service in services.web_services(listener, grpc_port, web_processes, grace):
                supervisor.start(service)
            supervisor.wait_for_start(lambda: welcome.poll() is not None)
            supervisor.run()


@contextmanager
def _only_up(home: "Home") -> Iterator[None]:
    """Lock the home against a second `up`, and share this process's settings with its commands."""
    from filelock import Timeout

    lock = home.up_lock()
    try:
        # Other commands hold the lock for a moment, to learn whether `up` runs.
        lock.acquire(timeout=0.5)
    except Timeout:
        message = f"`batchline up` already runs from {home.path}; stop it, or set BATCHLINE_HOME"
        raise BatchlineError(message) from None
    try:
        names = [n for n in os.environ if n.startswith("BATCHLINE_") and n not in _NOT_SHARED]
        home.share_settings({name: os.environ[name] for name in names})
        yield
    finally:
        # They may hold passwords.
        home.unshare_settings()
        lock.release()
