"""Holds what one event loop needs in order to serve: connections, caches and background tasks."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from django.conf import settings

from batchline.core.system.disk import DiskFull
from batchline.store.append_only import GroupCommit, sync_files
from batchline.store.connection import REDIS_ERRORS, connect_async, unavailable
from batchline.store.queue.producer import Producer
from batchline.store.queue.replies import ReplyListener
from batchline.store.queue.shared_blobs import SharedBlobPool
from batchline.store.queue.submissions import BlobUnreachable, Submission
from batchline.store.results.stored_requests import StoredRequests
from batchline.store.results.token_streams import StreamReader
from batchline.store.sweeper import INTERVAL_SECONDS, Sweeper, short_of_memory
from batchline.store.telemetry.counters import Counters, add_counts
from batchline.store.telemetry.failure_log import FailureBuffer, add_failures
from inference.observability import tracing
from inference.quality.log.buffer import BUFFER
from inference.serving.cancellation import DeadlineWatcher, DisconnectWaiter
from inference.serving.registry_cache import RegistryCache
from registry.redis_client import shared_redis

logger = logging.getLogger(__name__)

T = TypeVar("T")
_LOST = "Redis lost the request before it was answered"


class ServingContext:
    """Connects one event loop to Redis: it sends submissions, and receives their results.

    It owns the producer, the reply listener, the registry cache, and the counts and failures that
    have not been sent to Redis yet. Get it from `serving_context()`, and use it only on its own
    loop. To run items, call `dispatch`, which calls `run` and `store`.
    """

    def __init__(self) -> None:
        self.redis = connect_async(settings.BATCHLINE_REDIS_URL)
        self.registry_cache = RegistryCache(self.redis)
        self.counters = Counters()
        self.failures = FailureBuffer()
        self._listener = ReplyListener(self.redis)
        self._producer = Producer(self.redis, self._listener.address)
        self._blob_pool = SharedBlobPool()
        self.requests = StoredRequests(self.redis, self._listener)
        self.streams = StreamReader(self.redis, self._listener)
        self._threads = ThreadPoolExecutor(3, "upkeep")
        folder = settings.BATCHLINE_HOME.redis_folder
        self._commits = GroupCommit(partial(sync_files, shared_redis(), folder))
        self._attached = False
        self.loop = asyncio.get_running_loop()
        self.watcher = DeadlineWatcher(self._producer)
        readers = self._listen(), self._listener.read_large(), self.streams.run()
        jobs = (*self._producer.jobs(), *readers, self._upkeep())
        self._tasks = [asyncio.create_task(job) for job in jobs]

    @tracing.queued
    async def run(
        self, submission: Submission, disconnected: DisconnectWaiter | None = None
    ) -> None:
        """Queue a submission, and return when each of its items has a result.

        Raise the queue's refusal. Items that are still open at the end, as after a cancellation,
        are abandoned so that no worker starts them. If a worker cannot read the submission's
        shared-memory blobs, it is sent once more through Redis.
        """
        if not self._attached:
            await self._attach()
        self.watcher.add(submission, disconnected)
        self._listener.waiting[submission.id] = submission
        if submission.blobs:
            pool = submission.version.config.pool
            submission.shared_blobs = self._blob_pool.share(submission.blobs, pool)
        self._producer.send(submission)
        try:
            try:
                await submission.done
            except BlobUnreachable:
                self._blob_pool.give_up(submission.version.config.pool)
                self._blob_pool.end(submission.shared_blobs)
                self._producer.abandon(submission)
                submission.start_again()
                # Its watcher may have woken just now, and found nothing to do.
                self.watcher.remove(submission)
                self.watcher.add(submission, disconnected)
                self._producer.send(submission)
                await submission.done
        finally:
            del self._listener.waiting[submission.id]
            self.watcher.remove(submission)
            if submission.shared_blobs:
                self._blob_pool.end(submission.shared_blobs)
            if submission.open:
                self._producer.abandon(submission)

    @tracing.queued
    async def store(self, submission: Submission) -> None:
        """Queue a stored request, and return when it may be acknowledged."""
        if not self._attached:
            await self._attach()
        self._producer.send(submission)
        await submission.done
        await self.commit()

    async def commit(self) -> None:
        """Wait until the embedded Redis has written to disk all that it has accepted.

        An external Redis is not waited for: it syncs as it is configured to.
        """
        if settings.BATCHLINE_OWN_REDIS:
            await self._commits.wait()

    def keep_running(self, job: Coroutine[Any, Any, None]) -> None:
        """Run a background task until this context closes."""
        self._tasks.append(asyncio.create_task(job))

    def in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Run blocking work on this context's own threads.

        Use it for work that keeps a lease, which must not wait behind large bodies in asyncio's
        pool.
        """
        return self.loop.run_in_executor(self._threads, work)

    async def flush_counts(self, everything: bool = True) -> None:
        """Send Redis the failures and counts that were gathered: all, or some versions' counts."""
        if self.counters:
            counts = self.counters.take(everything)
            await self.in_thread(partial(add_counts, shared_redis(), counts))
        if self.failures:
            await self.in_thread(partial(add_failures, shared_redis(), self.failures.take()))

    async def close(self) -> None:
        """Stop the background tasks, send the last counts and logs, and close connections."""
        # On Python 3.11, redis-py's `wait_for` can swallow one cancellation.
        while running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running, timeout=1)
        with suppress(*REDIS_ERRORS):
            await self.flush_counts()
        await asyncio.to_thread(BUFFER.flush)
        await self.redis.aclose()
        self.registry_cache.close()
        self._blob_pool.close()
        self._commits.close()
        self._threads.shutdown(wait=False)
        _local.context = None

    async def _attach(self) -> None:
        """Announce this process's reply address in Redis, so that workers answer its requests."""
        try:
            await self._listener.announce()
        except REDIS_ERRORS as error:
            raise unavailable(error) from error
        if not self._attached:
            self._attached = True
            # Changes made while Redis was away were not announced.
            self.registry_cache.observe("")

    def _detach(self, error: Exception) -> None:
        """Fail every waiting request, since the connection to Redis was lost."""
        if self._attached:
            logger.warning("lost Redis: %s", error)
        self._attached = False
        self._producer.reconnect()
        cause = unavailable(error)
        self._listener.fail_all(cause.message if isinstance(cause, DiskFull) else _LOST)

    async def _listen(self) -> None:
        while True:
            try:
                await self._attach()
                await self._listener.read()
            except Exception as error:
                self._detach(error)
                await asyncio.sleep(0.1)

    async def _upkeep(self) -> None:
        """Keep this process announced, sweep the queues and send the counts, at intervals."""
        sweeper = Sweeper(shared_redis())

        def sweep() -> bool:
            sweeper.sweep()
            return short_of_memory(shared_redis())

        while True:
            try:
                if self._attached and not await self._listener.announce():
                    self._listener.fail_all(_LOST)
                self._producer.note_memory(await self.in_thread(sweep))
                await self.flush_counts(everything=False)
            except REDIS_ERRORS as error:
                logger.debug("upkeep failed: %s", error)
            except Exception:
                logger.exception("upkeep failed")
            await asyncio.sleep(INTERVAL_SECONDS)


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
