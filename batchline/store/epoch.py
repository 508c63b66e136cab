"""The epoch: a value that changes with the registry, so that caches can tell they are stale."""

import secrets

import redis

from batchline.store import keys


def raise_epoch(client: redis.Redis) -> None:
    # Random, since a counter could return to an old value when Redis loses data.
    client.eval(
        "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], ARGV[1])",
        1,
        keys.EPOCH,
        secrets.token_hex(8),
    )
