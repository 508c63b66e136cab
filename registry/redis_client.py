"""Gives each process a synchronous client for each Redis in Django's settings.

A pool's Redis holds its queues, its workers' heartbeats and its stored requests. The main Redis is
that of every pool that has none of its own, and holds everything else.
"""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

import redis
from django.conf import settings

from batchline.store.connection import REDIS_ERRORS, connect
from batchline.store.membership import QueueDepth, WorkerReport, list_workers, survey

T = TypeVar("T")

# How long one of several Redis servers may keep the answers of the others waiting.
_PATIENCE_SECONDS = 1
# The URLs of those that took longer, and have not answered since.
_late: set[str] = set()

redis_at = cache(connect)


def shared_redis() -> redis.Redis:
    """Return this process's client for the main Redis, which its threads share."""
    return redis_at(settings.BATCHLINE_REDIS_URL)


def pool_redis(pool: str) -> redis.Redis:
    return redis_at(pool_url(pool))


def pool_url(pool: str) -> str:
    return str(settings.BATCHLINE_POOL_REDIS_URLS.get(pool, settings.BATCHLINE_REDIS_URL))


def redis_urls() -> list[str]:
    """Return the URL of each Redis once, the main one first."""
    own = [url for _, url in sorted(settings.BATCHLINE_POOL_REDIS_URLS.items())]
    return list(dict.fromkeys([settings.BATCHLINE_REDIS_URL, *own]))


def pools_at(url: str) -> list[str]:
    """Return the pools that were given this Redis. The list is empty for the main one."""
    own = settings.BATCHLINE_POOL_REDIS_URLS if url != settings.BATCHLINE_REDIS_URL else {}
    return sorted(pool for pool in own if own[pool] == url)


def ask_each(ask: Callable[[redis.Redis], T]) -> dict[str, T | Exception]:
    """Call `ask` on every Redis at once, and return each answer or Redis error by its URL.

    A Redis that is slow to answer still gets the call, but counts as away.
    """
    urls = redis_urls()
    answers: dict[str, Future[T | Exception]] = {url: Future() for url in urls}

    def call(url: str) -> None:
        try:
            answer = ask(redis_at(url))
        except REDIS_ERRORS as error:
            answers[url].set_result(error)
        except Exception as error:
            answers[url].set_exception(error)
        else:
            _late.discard(url)
            answers[url].set_result(answer)

    def result(url: str) -> T | Exception:
        # One that was late before is given only a moment, in case it is back.
        until = started + _PATIENCE_SECONDS / (10 if url in _late else 1)
        try:
            return answers[url].result(max(until - time.monotonic(), 0))
        except TimeoutError:
            _late.add(url)
            return redis.TimeoutError("Redis did not answer in time")

    started = time.monotonic()
    if len(urls) == 1:
        call(urls[0])
    else:
        for url in urls:
            threading.Thread(target=call, args=[url], name="ask-redis", daemon=True).start()
    return {url: result(url) for url in urls}


def from_each(ask: Callable[[redis.Redis], T]) -> list[T]:
    """Return what `ask` gives on every Redis that answers. Raise if none does."""
    answers = list(ask_each(ask).values())
    given = [answer for answer in answers if not isinstance(answer, Exception)]
    if not given and isinstance(answers[0], Exception):
        raise answers[0]
    return given


def all_workers() -> list[WorkerReport]:
    """Return the live workers of every Redis that answers. Raise if none does."""
    return [worker for workers in from_each(list_workers) for worker in workers]


def workers_of(pools: Iterable[str]) -> list[WorkerReport]:
    """Return the live workers of these pools. Raise if the Redis of any is away."""
    urls = {pool: pool_url(pool) for pool in pools}
    found = {url: list_workers(redis_at(url)) for url in set(urls.values())}
    return [worker for pool, url in urls.items() for worker in found[url] if worker.pool == pool]


def survey_all() -> tuple[list[WorkerReport], list[QueueDepth]]:
    """Return the live workers and the queues of every Redis that answers. Raise if none does."""
    surveys = from_each(survey)
    queues = [queue for _, queues in surveys for queue in queues]
    workers = [worker for workers, _ in surveys for worker in workers]
    return workers, sorted(queues, key=lambda queue: (queue.version, queue.lane))
