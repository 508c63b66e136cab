"""Defines `batchline status`, which shows models, workers, queues and problems."""

import json
from typing import Any

import click

from batchline.cli._monitoring import read
from batchline.cli._tables import table


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
def command(as_json: bool) -> None:
    """Show models, workers, queues, and what is wrong.

    Exits with 1 if something keeps ready versions from serving.

    \b
    Example:
      batchline status --json
    """
    from batchline.client import reports

    status = read(reports.status, _local)
    if as_json:
        click.echo(json.dumps(status, indent=2))
    else:
        _print(status)
    if status["problems"]:
        raise SystemExit(1)


def _local() -> Any:
    from inference.observability.health import status

    return status()


def _device(worker: Any) -> str:
    """Return a worker's device and, for a GPU, how full it is."""
    if (used := worker.get("gpu_used_bytes")) is None:
        return str(worker["device"])
    return f"{worker['device']} ({used / 2**30:.1f} of {worker['gpu_total_bytes'] / 2**30:.1f} GiB)"


def _takes_work(worker: Any) -> str:
    if not worker["takes_work"]:
        return "no"
    return "yes" if worker.get("ready", True) else "yes, not ready"


def _print(status: Any) -> None:
    models = [
        (
            model["name"],
            " ".join(f"{alias}={number}" for alias, number in model["aliases"].items()),
            "{version} {status}".format(**model["latest"]) if model["latest"] else "",
        )
        for model in status["models"]
    ]
    workers = [
        (
            worker["id"],
            worker["pool"],
            _device(worker),
            _takes_work(worker),
            f"{worker['memory_bytes'] / 2**20:.0f} MiB",
            " ".join(worker["loaded"][:8]) + (" …" if len(worker["loaded"]) > 8 else ""),
        )
        for worker in status["workers"]
    ]
    queues = [
        (queue["version"], queue["lane"], queue["items"], f"{queue['oldest_seconds']:.1f} s")
        for queue in status["queues"]
    ]
    for heads, rows, empty in (
        (("MODEL", "ALIASES", "LATEST"), models, "No models."),
        (("WORKER", "POOL", "DEVICE", "TAKES WORK", "MEMORY", "LOADED"), workers, "No workers."),
        (("QUEUE", "LANE", "ITEMS", "OLDEST"), queues, "Nothing is queued."),
    ):
        table(heads, rows, empty)
        click.echo()
    pools = status.get("pools", ())
    if len(pools) > 1 or any(pool["state"] in ("asleep", "waking") for pool in pools):
        backlogs = [
            (pool["name"], pool["state"], pool["workers"], f"{pool['backlog_seconds']:,.1f} s")
            for pool in pools
        ]
        table(("POOL", "STATE", "WORKERS", "BACKLOG"), backlogs, "")
        click.echo()
    processes = status.get("processes", ())
    if len({each["release"] for each in processes}) > 1:
        rows = [(each["role"], each["host"], each["pid"], each["release"]) for each in processes]
        table(("PROCESS", "HOST", "PID", "RELEASE"), rows, "")
        click.echo()
    for model in status["models"]:
        if model["latest"] and model["latest"]["error"]:
            click.echo("Failed: {}@{version}: {error}".format(model["name"], **model["latest"]))
    for problem in status["problems"]:
        click.echo(f"Problem: {problem}")
