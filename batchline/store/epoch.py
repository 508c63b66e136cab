"""The epoch: a value that changes with the registry, so that caches can tell they are stale."""

import secrets

import redis
import redis.asyncio

from batchline.store.scripts import EPOCH


def raise_epoch(client: redis.Redis) -> None:
    # Random, since a counter could return to an old value when Redis loses data.
    EPOCH.run(client, {"epoch": secrets.token_hex(8)})


def read_epoch(client: redis.Redis) -> str:
    return str(EPOCH.run(client, {}).decode())


async def read_epoch_async(client: redis.asyncio.Redis) -> str:
    return str((await EPOCH.run_async(client, {})).decode())
