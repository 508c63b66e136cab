"""Summarizes the whole installation: its problems, each model's traffic, and its workers."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, TypedDict

from batchline.core.names import LIVE
from batchline.store.connection import REDIS_ERRORS
from inference.observability import health
from inference.observability.backlog import PoolReport
from inference.observability.problems import (
    Problem,
    of_deliveries,
    of_drift,
    of_releases,
    of_traffic,
)
from inference.observability.traffic import (
    RECENT_SECONDS,
    MaySee,
    Traffic,
    VersionTraffic,
    recent_traffic,
    sees_all,
    traffic_of,
)


class ModelOverview(TypedDict):
    """The recent traffic and the queues of one model.

    `queued_items` counts the items that wait or run in any lane. `oldest_seconds` is the age of the
    oldest item in the live lane.
    """

    name: str
    live: int | None
    traffic: Traffic
    by_version: list[VersionTraffic]
    queued_items: int
    oldest_seconds: float


class WorkerOverview(TypedDict):
    """A running worker, and the versions that it has loaded."""

    id: str
    host: str
    pool: str
    device: str
    memory_bytes: int
    gpu_used_bytes: int | None
    gpu_total_bytes: int | None
    takes_work: bool
    ready: bool
    loaded: list[str]


class Overview(TypedDict):
    """A summary of the installation, with the traffic of the last `window_seconds`.

    Models with a problem come first, then the others from the busiest down.
    """

    window_seconds: int
    problems: list[Problem]
    models: list[ModelOverview]
    workers: list[WorkerOverview]
    pools: list[PoolReport]


def overview(may_see: MaySee = sees_all) -> Overview:
    """Return the summary, in a number of queries and round trips that does not grow with models."""
    status = health.status(may_see)
    models = _models(status)
    problems: list[Problem] = [
        {"kind": "system", "model": None, "message": message} for message in status["problems"]
    ]
    for model in models:
        problems += of_traffic(model["name"], model["traffic"], model["oldest_seconds"])
    problems += (
        problem for problem in (*of_releases(), *of_drift()) if may_see(problem["model"] or "")
    )
    if may_see is sees_all:
        problems += of_deliveries()
    troubled = {problem["model"] for problem in problems}
    models.sort(key=lambda model: (model["name"] not in troubled, -model["traffic"]["items"]))
    workers: list[Any] = [
        {field: worker[field] for field in WorkerOverview.__annotations__}
        for worker in status["workers"]
    ]
    return {
        "window_seconds": RECENT_SECONDS,
        "problems": problems,
        "models": models,
        "workers": workers,
        "pools": status["pools"],
    }


def _models(status: dict[str, Any]) -> list[ModelOverview]:
    recent, idle = {}, (traffic_of([], RECENT_SECONDS), list[VersionTraffic]())
    # If Redis cannot be reached, `status` already lists that as a problem.
    with suppress(*REDIS_ERRORS):
        recent = recent_traffic()
    queues = defaultdict(list)
    for queue in status["queues"]:
        queues[queue["version"].partition("@")[0]].append(queue)
    return [
        {
            "name": (name := model["name"]),
            "live": model["aliases"].get(LIVE),
            "traffic": recent.get(name, idle)[0],
            "by_version": recent.get(name, idle)[1],
            "queued_items": sum(queue["items"] for queue in queues[name]),
            "oldest_seconds": max(
                (queue["oldest_seconds"] for queue in queues[name] if queue["lane"] == "live"),
                default=0,
            ),
        }
        for model in status["models"]
    ]
