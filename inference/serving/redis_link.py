"""Connects one event loop to one Redis: it sends submissions, and receives their results."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import redis
from django.conf import settings

from batchline.core.system.disk import DiskFull
from batchline.store.append_only import GroupCommit, sync_files
from batchline.store.connection import REDIS_ERRORS, connect_async, unavailable
from batchline.store.epoch import raise_epoch_async
from batchline.store.queue.producer import Producer
from batchline.store.queue.replies import ReplyListener, Watchers
from batchline.store.queue.shared_blobs import SharedBlobPool
from batchline.store.queue.submissions import BlobUnreachable, Submission
from batchline.store.results.stored_requests import StoredRequests
from batchline.store.results.token_streams import StreamReader
from batchline.store.sweeper import INTERVAL_SECONDS, Sweeper, short_of_memory
from inference.serving.cancellation import DeadlineWatcher, DisconnectWaiter
from registry.redis_client import pools_at, redis_at, redis_urls

logger = logging.getLogger(__name__)

T = TypeVar("T")
_LOST = "Redis lost the request before it was answered"


class RedisLink:
    """Owns the producer, the reply listener and the threads for one Redis.

    No other link waits for any of them, so a Redis that is away holds up only its own pools.
    `on_attach` is called each time that Redis is reached after a break.
    """

    def __init__(
        self,
        url: str,
        blob_pool: SharedBlobPool,
        watchers: Watchers,
        on_attach: Callable[["RedisLink"], None],
    ) -> None:
        self.url = url
        self.redis, self.blocking_redis = connect_async(url), redis_at(url)
        self._listener = ReplyListener(self.redis, watchers)
        self._producer = Producer(self.redis, self._listener.address)
        self.requests = StoredRequests(self.redis, self._listener)
        self.streams = StreamReader(self.redis, self._listener)
        self.watcher = DeadlineWatcher(self._producer)
        self._blob_pool = blob_pool
        self._on_attach = on_attach
        self._threads = ThreadPoolExecutor(3, "upkeep")
        folder = settings.BATCHLINE_HOME.redis_folder
        self._commits = GroupCommit(partial(sync_files, self.blocking_redis, folder))
        self._embedded = settings.BATCHLINE_OWN_REDIS and url == settings.BATCHLINE_REDIS_URL
        self.attached = self._lost = self._late = False

    @property
    def away(self) -> bool:
        """Return whether Redis was lost or too slow, and has not answered since."""
        return self._lost or self._late

    def jobs(self, chores: Callable[[], Awaitable[None]]) -> list[Coroutine[Any, Any, None]]:
        """Return the coroutines that must run in the background. `chores` ends each upkeep."""
        readers = self._listen(), self._listener.read_large(), self.streams.run()
        return [*self._producer.jobs(), *readers, self._upkeep(chores)]

    async def run(self, submission: Submission, disconnected: DisconnectWaiter | None) -> None:
        """Do as `ServingContext.run` says, on this Redis."""
        if not self.attached:
            await self._attach()
        self.watcher.add(submission, disconnected)
        self._listener.waiting[submission.id] = submission
        if submission.blobs and not submission.sent_again:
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

    async def store(self, submission: Submission) -> None:
        """Queue a stored request, and return when it may be acknowledged."""
        if not self.attached:
            await self._attach()
        self._producer.send(submission)
        await submission.done
        await self.commit()

    async def commit(self) -> None:
        """Wait until the embedded Redis has written to disk all that it has accepted.

        An external Redis is not waited for: it syncs as it is configured to.
        """
        if self._embedded:
            await self._commits.wait()

    async def within(self, seconds: float, answer: Awaitable[T]) -> T:
        """Return an answer from this Redis. If it takes longer, raise and count Redis as away."""
        try:
            async with asyncio.timeout(seconds):
                return await answer
        except TimeoutError:
            self._late = True
            raise redis.TimeoutError("Redis did not answer in time") from None

    def in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Run blocking work with this Redis on the link's own threads.

        Use it for work that keeps a lease, which must not wait behind large bodies in asyncio's
        pool.
        """
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def close(self) -> None:
        await self.redis.aclose()
        self._commits.close()
        self._threads.shutdown(wait=False)

    async def _attach(self) -> None:
        """Announce this process's reply address in Redis, so that workers answer its requests."""
        try:
            await self._listener.announce()
            if self._lost and len(redis_urls()) > 1:
                # It may still have an epoch that the others have left behind.
                await raise_epoch_async(self.redis)
        except REDIS_ERRORS as error:
            raise unavailable(error) from error
        if not self.attached:
            self.attached, self._lost = True, False
            self._on_attach(self)

    def _detach(self, error: Exception) -> None:
        """Fail every waiting request, since the connection to Redis was lost."""
        if self.attached:
            pools = ", ".join(pools_at(self.url))
            logger.warning("lost Redis%s: %s", pools and f" of the pool {pools}", error)
        self.attached, self._lost = False, True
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

    async def _upkeep(self, chores: Callable[[], Awaitable[None]]) -> None:
        """Keep this process announced, sweep the queues and do the chores, at intervals."""
        sweeper = Sweeper(self.blocking_redis)

        def sweep() -> bool:
            sweeper.sweep()
            return short_of_memory(self.blocking_redis)

        while True:
            try:
                if self.attached and not await self._listener.announce():
                    self._listener.fail_all(_LOST)
                self._producer.note_memory(await self.in_thread(sweep))
                self._late = False
                await chores()
            except REDIS_ERRORS as error:
                logger.debug("upkeep failed: %s", error)
            except Exception:
                logger.exception("upkeep failed")
            await asyncio.sleep(INTERVAL_SECONDS)
