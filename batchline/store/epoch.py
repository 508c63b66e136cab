"""Reads and changes the epoch, a value in Redis that changes whenever the registry does.

A process notes the epoch when it fills its registry cache. `enqueue.lua` refuses items that were
checked under another epoch, so a stale cache is noticed without a database query.
"""

import secrets
from typing import Any

import redis
import redis.asyncio

from batchline.store import keys
from batchline.store.scripts import EPOCH


def raise_epoch(client: redis.Redis) -> None:
    """Set a new epoch, which makes every registry cache stale."""
    EPOCH.run(client, _new())


async def raise_epoch_async(client: redis.asyncio.Redis) -> None:
    await EPOCH.run_async(client, _new())


def read_epoch(client: redis.Redis) -> str:
    return str(EPOCH.run(client, {}).decode())


async def read_epoch_async(client: redis.asyncio.Redis) -> str:
    # A script costs Redis several times as much, and is needed only to start an epoch.
    epoch: Any = await client.get(f"{keys.PREFIX}epoch") or await EPOCH.run_async(client, {})
    return str(epoch.decode())


def _new() -> dict[str, str]:
    # Random, since a counter could return to an old value when Redis loses data.
    return {"epoch": secrets.token_hex(8)}
