"""Holds what one event loop needs in order to serve: connections, caches and background tasks."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from batchline.store.connection import REDIS_ERRORS
from batchline.store.epoch import read_epoch_async
from batchline.store.queue.replies import Watchers
from batchline.store.queue.shared_blobs import SharedBlobPool
from batchline.store.queue.submissions import Submission
from batchline.store.telemetry.counters import Counters, add_counts
from batchline.store.telemetry.failure_log import FailureBuffer, add_failures
from batchline.store.telemetry.hand_over import hand_over
from inference.observability import tracing
from inference.pools.router import Router
from inference.quality.log.buffer import BUFFER
from inference.serving.cancellation import DisconnectWaiter
from inference.serving.redis_link import RedisLink
from inference.serving.registry_cache import RegistryCache
from registry.redis_client import redis_urls, shared_redis

T = TypeVar("T")


class ServingContext:
    """Connects one event loop to Redis: it sends submissions, and receives their results.

    It owns a link to each Redis, the registry cache, and the counts and failures that have not been
    sent to Redis yet. Get it from `serving_context()`, and use it only on its own loop. To run
    items, call `dispatch`, which calls `run` and `store`.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.registry_cache = RegistryCache(self._read_epoch)
        self.counters = Counters()
        self.failures = FailureBuffer()
        self._blob_pool = SharedBlobPool()
        watchers: Watchers = {}
        self.links = [
            RedisLink(url, self._blob_pool, watchers, self._on_attach) for url in redis_urls()
        ]
        self.main = self.links[0]
        self.router = Router(self.links, self.registry_cache) if self.links[1:] else None
        self._queues = self.router or self.main
        self.requests = self.router or self.main.requests
        self.watcher = self.main.watcher
        jobs = [job for link in self.links for job in link.jobs(partial(self._chores, link))]
        self._tasks = [asyncio.create_task(job) for job in jobs]

    def link_of(self, pool: str) -> RedisLink:
        return self.router.link_of(pool) if self.router else self.main

    @tracing.queued
    async def run(
        self, submission: Submission, disconnected: DisconnectWaiter | None = None
    ) -> None:
        """Queue a submission, and return when each of its items has a result.

        Raise the queue's refusal. Items that are still open at the end, as after a cancellation,
        are abandoned so that no worker starts them. If a worker cannot read the submission's
        shared-memory blobs, it is sent once more through Redis.
        """
        await self._queues.run(submission, disconnected)

    @tracing.queued
    async def store(self, submission: Submission) -> None:
        """Queue a stored request, and return when it may be acknowledged."""
        await self._queues.store(submission)

    async def commit(self, request_id: str) -> None:
        """Wait until a request that was stored earlier may be acknowledged."""
        await (self.router.commit(request_id) if self.router else self.main.commit())

    def keep_running(self, job: Coroutine[Any, Any, None]) -> None:
        """Run a background task until this context closes."""
        self._tasks.append(asyncio.create_task(job))

    async def flush_counts(self, everything: bool = True) -> None:
        """Send Redis the failures and counts that were gathered: all, or some versions' counts."""
        if self.counters:
            counts = self.counters.take(everything)
            await self.main.in_thread(partial(add_counts, shared_redis(), counts))
        if self.failures:
            await self.main.in_thread(partial(add_failures, shared_redis(), self.failures.take()))

    async def close(self) -> None:
        """Stop the background tasks, send the last counts and logs, and close connections."""
        # On Python 3.11, redis-py's `wait_for` can swallow one cancellation.
        while running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running, timeout=1)
        with suppress(*REDIS_ERRORS):
            await self.flush_counts()
        await asyncio.to_thread(BUFFER.flush)
        for link in self.links:
            await link.close()
        self.registry_cache.close()
        self._blob_pool.close()
        _local.context = None

    async def _read_epoch(self) -> str:
        if self.router:
            return await self.router.read_epoch()
        return await read_epoch_async(self.main.redis)

    def _on_attach(self, link: RedisLink) -> None:
        # Changes made while Redis was away were not announced.
        if self.router:
            self.router.observe(link, "")
        else:
            self.registry_cache.observe("")

    async def _chores(self, link: RedisLink) -> None:
        if self.router:
            await self.router.follow_epoch(link)
        if link is self.main:
            await self.flush_counts(everything=False)
        elif not self.main.away:
            await hand_over(link.redis, self.counters, self.failures)


class _ThreadContext(threading.local):
    context: ServingContext | None = None


# By thread, since asking for the running loop costs a system call.
_local = _ThreadContext()


def serving_context() -> ServingContext:
    """Return the running event loop's context, which is started on first use."""
    context = _local.context
    if context is None or context.loop.is_closed():
        context = _local.context = ServingContext()
    return context


def run_from_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a background event loop, and return its result.

    It is for code that has no loop of its own, such as `runserver` and a worker's gate.
    """
    with _starting:
        loop = _background_loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


_starting = threading.Lock()


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="serving-context", daemon=True).start()
    return loop
