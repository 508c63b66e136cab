"""Defines `batchline worker`, which runs a worker alone."""

import warnings

import click

from batchline.cli import _options, setup_django
from batchline.core.system.startup import importing


@click.command("worker")
@click.option(
    "--device",
    default="auto",
    show_default=True,
    metavar="auto|cpu|cuda:N",
    help="Where models run. auto starts a worker for each GPU, or one on the CPU.",
)
@click.option(
    "--pool",
    default="default",
    show_default=True,
    metavar="NAME",
    help="Run the versions whose config names this pool.",
)
@click.option(
    "--health-port",
    type=click.IntRange(1, 65535),
    metavar="N",
    help="Answer /healthz here, and /readyz once the versions that the pool serves are loaded.",
)
@_options.host
def command(device: str, pool: str, health_port: int | None, host: str) -> None:
    """Run a Celery worker alone.

    The database must be migrated, and Redis must run. SIGTERM finishes the running batches.

    \b
    Example:
      batchline worker --device cuda:0 --pool gpu
    """
    from batchline.core.names import check_name
    from workers.execution.devices import resolve_devices

    check_name(pool, "pool")
    devices = resolve_devices(device)
    setup_django()
    from batchline.launch.open_files import raise_open_files_limit
    from batchline.launch.ports import listen
    from batchline.launch.preflight import check_services
    from batchline.launch.services import worker_services
    from batchline.launch.supervisor import supervise
    from batchline.launch.worker_health import serve_health
    from registry.redis_client import pool_url

    check_services(pool)
    raise_open_files_limit()
    if health_port:
        serve_health(listen(host, health_port, "--health-port"), pool_url(pool), len(devices))
    if len(devices) == 1:
        with importing():
            from workers.main import run_worker

        # Celery's warning to root advises an option that this command does not have.
        warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")
        run_worker(devices[0], pool)
    else:
        supervise(worker_services(devices, pool))
