"""Defines `batchline worker`, which runs a worker alone."""

import warnings

import click

from batchline.cli import setup_django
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
def command(device: str, pool: str) -> None:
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
    from batchline.launch.preflight import check_services
    from batchline.launch.services import worker_services
    from batchline.launch.supervisor import supervise

    check_services()
    raise_open_files_limit()
    if len(devices) == 1:
        with importing():
            from workers.main import run_worker

        # Celery's warning to root advises an option that this command does not have.
        warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")
        run_worker(devices[0], pool)
    else:
        supervise(worker_services(devices, pool))
