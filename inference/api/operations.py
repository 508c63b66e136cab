"""Serves the routes for operators: health, status, metrics and a pool's backlog."""

import asyncio
from typing import Any

from django.db import connection
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from batchline.core.errors import BadRequest
from batchline.core.names import check_name
from inference.http.routes import Reply, Request, Route, json_reply
from inference.observability import backlog, health, metrics
from inference.serving.auth import current_caller
from inference.serving.context import serving_context
from registry.auth.keys import Caller

_MAX_RECENT_SECONDS = 3600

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


async def _pool(request: Request) -> Reply:
    def read(pool: str, recent: int) -> backlog.PoolReport:
        try:
            return backlog.pool_report(pool, recent)
        finally:
            connection.close()

    await current_caller(request.token)
    pool = check_name(request.params["pool"], "pool")
    recent = request.query.get("recent", str(backlog.RECENT_SECONDS))
    if not (recent.isdecimal() and len(recent) < 10 and int(recent) <= _MAX_RECENT_SECONDS):
        raise BadRequest(f"expected whole seconds, from 0 to {_MAX_RECENT_SECONDS}", "recent")
    return json_reply(await asyncio.to_thread(read, pool, int(recent)))


ROUTES = [
    Route("GET", "/healthz", _alive, credential=None),
    Route("GET", "/readyz", _ready, credential=None),
    Route("GET", "/metrics", _metrics),
    Route("GET", "/api/v1/status", _status),
    Route("GET", "/api/v1/pools/(?P<pool>[^/]+)", _pool),
]
