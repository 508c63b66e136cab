"""Sends each request to its pool's Redis, and keeps keys, aliases and ids the same on them all.

An installation with one Redis has no router.
"""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import redis
from msgspec.structs import replace

from batchline.core.data.generation import STREAM_PARAMETER
from batchline.core.data.items import Items
from batchline.core.errors import NotFound, RateLimited, RetryLater, Unavailable
from batchline.core.names import Ref
from batchline.store.connection import REDIS_ERRORS
from batchline.store.epoch import read_epoch_async
from batchline.store.queue.producer import StaleEpoch
from batchline.store.queue.submissions import Submission
from batchline.store.results.stored_requests import StoredHeader
from batchline.store.scripts import RATE
from batchline.store.shared_calls import SharedCalls
from inference.serving.cancellation import DisconnectWaiter
from inference.serving.redis_link import RedisLink
from inference.serving.registry_cache import RegistryCache
from registry.redis_client import pool_url
from registry.versions.resolve import resolve

T = TypeVar("T")

# The answer to items that still wait when their version moves to a pool with another Redis.
MOVED = Unavailable("the version has moved to another pool")

# How long a call waits for one Redis when another can answer in its place, and when none can.
_BRIEF_SECONDS = 0.25
_PATIENT_SECONDS = 1
_MOVE_PAUSE_SECONDS = 0.05
_MARK_LENGTH = 6


def has_moved(error: Unavailable) -> bool:
    return error.message == MOVED.message


class Router:
    """Does over several links what a `RedisLink` and its `requests` do for one Redis.

    Each Redis has an epoch of its own. The registry cache's epoch lists them all, in the order of
    the links and with spaces between, so a change on any Redis outdates the cache.
    """

    def __init__(self, links: Sequence[RedisLink], registry_cache: RegistryCache) -> None:
        self._links = list(links)
        self._by_url = {link.url: link for link in links}
        self._by_mark = {_mark_of(link.url): link for link in links}
        self._charges = {link: SharedCalls(partial(RATE.run_async, link.redis)) for link in links}
        self._registry_cache = registry_cache
        self._turn = 0

    def link_of(self, pool: str) -> RedisLink:
        return self._by_url[pool_url(pool)]

    async def run(self, submission: Submission, disconnected: DisconnectWaiter | None) -> None:
        """Run a submission in its pool. If its version moves meanwhile, send what is open again."""
        while True:
            try:
                return await self._send(submission, lambda link: link.run(submission, disconnected))
            except Unavailable as error:
                # A stream's reader has to follow too, so it sends its request again by itself.
                streamed = STREAM_PARAMETER in submission.items.blocks[0].parameters
                if streamed or not has_moved(error):
                    raise
            await asyncio.sleep(_MOVE_PAUSE_SECONDS)
            await self._registry_cache.sync()
            version = submission.version
            now = await self._registry_cache.get(resolve, Ref(version.model, version.number))
            config = replace(version.config, pool=now.config.pool)
            submission.version = replace(version, config=config)
            submission.start_again()

    async def store(self, submission: Submission) -> None:
        await self._send(submission, lambda link: link.store(submission))

    def stored_id(self, request_id: str, pool: str) -> str:
        """Return the id for a stored request. Its end says which Redis to ask first."""
        return request_id[:-_MARK_LENGTH] + _mark_of(pool_url(pool))

    async def wait(
        self,
        request_id: str,
        owner: str,
        seconds: float = 0,
        gone: Callable[[], Awaitable[object]] | None = None,
    ) -> tuple[StoredHeader, Items]:
        return await self._search(
            request_id, lambda link: link.requests.wait(request_id, owner, seconds, gone)
        )

    async def cancel(self, request_id: str, owner: str) -> tuple[StoredHeader, Items]:
        return await self._search(request_id, lambda link: link.requests.cancel(request_id, owner))

    async def find(self, idempotency: str) -> list[str]:
        """Look for an idempotency key on each Redis that answers, as its alias may have moved."""

        async def find_in(link: RedisLink) -> list[str]:
            with suppress(*REDIS_ERRORS):
                return await link.within(_PATIENT_SECONDS, link.requests.find(idempotency))
            return []

        found = await asyncio.gather(*(find_in(link) for link in self._links if not link.away))
        return next(filter(None, found), [])

    async def commit(self, request_id: str) -> None:
        """Wait until a stored request is on disk, if the embedded Redis has it."""
        await self._by_mark.get(request_id[-_MARK_LENGTH:], self._links[0]).commit()

    def stop_waiting(self) -> None:
        for link in self._links:
            link.requests.stop_waiting()

    async def read_epoch(self) -> str:
        """Return the cache's epoch with the latest of one Redis, any that answers.

        A change is announced on them all, so they take turns.
        """
        self._turn += 1
        for link in self._from(self._turn):
            with suppress(*REDIS_ERRORS):
                epoch = await link.within(_BRIEF_SECONDS, read_epoch_async(link.redis))
                return self._with_epoch(link, epoch)
        # A process that is too busy takes every Redis for slow, and must still see a change.
        link = next((link for link in self._links if link.attached), self._links[0])
        return self._with_epoch(link, await read_epoch_async(link.redis))

    async def follow_epoch(self, link: RedisLink) -> None:
        """Outdate the cache if this Redis has been told of a change that another has missed."""
        self.observe(link, await read_epoch_async(link.redis))

    def observe(self, link: RedisLink, epoch: str) -> None:
        self._registry_cache.observe(self._with_epoch(link, epoch))

    def _with_epoch(self, link: RedisLink, epoch: str) -> str:
        epochs = self._epochs(self._registry_cache.epoch)
        return " ".join((epochs | {link: epoch}).values())

    def _epochs(self, joined: str) -> dict[RedisLink, str]:
        epochs = joined.split(" ") if joined else [""] * len(self._links)
        return dict(zip(self._links, epochs, strict=True))

    def _from(self, position: int) -> list[RedisLink]:
        """Return the links that are not away, from this position on and round again."""
        first = position % len(self._links)
        return [link for link in self._links[first:] + self._links[:first] if not link.away]

    async def _send(
        self, submission: Submission, send: Callable[[RedisLink], Awaitable[None]]
    ) -> None:
        link, epoch = self.link_of(submission.version.config.pool), submission.epoch
        if link.away:
            # Its alias or its version may have been moved for just this reason.
            await self._registry_cache.confirm(epoch)
        refund = await self._charge(submission, link) if submission.rate else None
        if epoch is not None:
            submission.epoch = self._epochs(epoch)[link]
        try:
            await send(link)
        except (StaleEpoch, RetryLater) as refusal:
            if refund and not submission.entry_ids:
                with suppress(*REDIS_ERRORS):
                    await refund()
            if isinstance(refusal, StaleEpoch):
                raise StaleEpoch(self._with_epoch(link, refusal.epoch)) from None
            raise

    async def _charge(
        self, submission: Submission, target: RedisLink
    ) -> Callable[[], Awaitable[object]] | None:
        """Charge the key's rate, unless the `target` is to. Return a function that takes it back.

        A key's allowance is kept in one Redis, which its id picks. While that is away, the next is.
        """
        key, rate, requests = submission.key, submission.rate, len(submission.ids) or 1

        def charge(link: RedisLink, requests: int) -> Awaitable[object]:
            return link.within(_BRIEF_SECONDS, self._charges[link].ask((key, requests, rate)))

        for link in self._from(zlib.crc32(key.encode())):
            if link is target:
                break
            with suppress(*REDIS_ERRORS):
                if not await charge(link, requests):
                    # The rate may have been raised, or the key revoked.
                    await self._registry_cache.confirm(submission.epoch)
                    raise RateLimited(f"this key may make {rate} requests a second")
                submission.rate = None
                return partial(charge, link, -requests)
        return None

    async def _search(self, request_id: str, ask: Callable[[RedisLink], Awaitable[T]]) -> T:
        """Return the answer of the Redis that has a stored request.

        An id names none if it is older than the setting, or its Redis has a new address. It is
        then unknown only if every Redis says so.
        """
        named = self._by_mark.get(request_id[-_MARK_LENGTH:])
        unknown, unsure = None, False
        for link in sorted(self._links, key=lambda link: link is not named):
            try:
                if link is named or not link.away:
                    return await ask(link)
            except NotFound as error:
                unknown = error
                continue
            except REDIS_ERRORS:
                pass
            unsure |= named in (None, link)
        raise unknown if unknown and not unsure else redis.ConnectionError("Redis is away")


def _mark_of(url: str) -> str:
    """Return some hexadecimal digits for a Redis's address. Its passwords are left out."""
    address = url.partition("?")[0].rpartition("@")[2].rpartition("://")[2]
    return f"{zlib.crc32(address.encode()):08x}"[:_MARK_LENGTH]
