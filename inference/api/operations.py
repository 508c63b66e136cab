"""Serves the routes for operators: health, status and metrics."""

import asyncio
from typing import Any

from django.db import connection
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from inference.http.routes import Reply, Request, Route, json_reply
from inference.observability import health, metrics
from inference.serving.auth import current_caller
from inference.serving.context import serving_context
from registry.auth.keys import Caller

_checking: dict[asyncio.AbstractEventLoop, asyncio.Task[dict[str, bool]]] = {}


async def readiness() -> dict[str, bool]:
    """Return the result of each readiness check.

    Concurrent callers share one run, because it takes a thread and a query, and needs no key.
    """
    loop = asyncio.get_running_loop()
    if loop not in _checking:
        _checking[loop] = asyncio.create_task(asyncio.to_thread(health.readiness))
        _checking[loop].add_done_callback(lambda _: _checking.pop(loop))
    return await asyncio.shield(_checking[loop])


async def _alive(request: Request) -> Reply:
    return json_reply({"status": "alive"})


async def _ready(request: Request) -> Reply:
    checks = await readiness()
    ready = all(checks.values())
    return json_reply(
        {"status": "ready" if ready else "not ready", **checks}, 200 if ready else 503
    )


async def _status(request: Request) -> Reply:
    def read(caller: Caller) -> dict[str, Any]:
        try:
            return health.status(caller.may_use)
        finally:
            connection.close()

    return json_reply(await asyncio.to_thread(read, await current_caller(request.token)))


async def _metrics(request: Request) -> Reply:
    def expose(caller: Caller) -> bytes:
        try:
            return metrics.exposition(caller.may_use)
        finally:
            connection.close()

    caller = await current_caller(request.token)
    await serving_context().flush_counts()
    text = await asyncio.to_thread(expose, caller)
    return Reply(text, content_type=CONTENT_TYPE_PLAIN_0_0_4)


ROUTES = [
    Route("GET", "/healthz", _alive, credential=None),
    Route("GET", "/readyz", _ready, credential=None),
    Route("GET", "/metrics", _metrics),
    Route("GET", "/api/v1/status", _status),
]
