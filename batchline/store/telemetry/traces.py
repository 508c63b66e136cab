"""Keeps each traced request's W3C `traceparent` in Redis, where a worker finds it."""

from collections.abc import Sequence
from typing import Any

import redis
import redis.asyncio

from batchline.store.keys import PREFIX


def _key(request: str) -> str:
    return f"{PREFIX}trace:{request}"


async def remember(client: redis.asyncio.Redis, request: str, parent: str, timeout_ms: int) -> None:
    await client.set(_key(request), parent, px=timeout_ms)


async def forget(client: redis.asyncio.Redis, request: str) -> None:
    await client.delete(_key(request))


def parents(client: redis.Redis, requests: Sequence[str]) -> dict[str, str]:
    """Return the `traceparent` of each of these requests that is traced, by its id."""
    found: Any = client.mget([_key(request) for request in requests])
    return {id: value.decode() for id, value in zip(requests, found, strict=True) if value}
