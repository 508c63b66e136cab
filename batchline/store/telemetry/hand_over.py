"""Takes counts and failures out of a pool's own Redis, since they are read from the main one."""

import redis.asyncio

from batchline.store.scripts import Script
from batchline.store.telemetry.counters import Counters
from batchline.store.telemetry.failure_log import FailureBuffer, decode_failure

_HAND_OVER = Script("hand_over")


async def hand_over(
    client: redis.asyncio.Redis, counters: Counters, failures: FailureBuffer
) -> None:
    """Move what this Redis has gathered into a process's buffers. Only one process gets each."""
    totals, fresh, logged = await _HAND_OVER.run_async(client, {})
    # Some counts are only among the fresh ones, which expire sooner than the totals.
    counts = dict(zip(fresh[::2], fresh[1::2], strict=True))
    for version, fields in totals:
        for field, amount in zip(fields[::2], fields[1::2], strict=True):
            counts[version + b" " + field] = amount
    for name, amount in counts.items():
        version, field = name.decode().split(" ", 1)
        counters.of(version)[field] += int(amount)
    for entry in logged:
        failures.add(decode_failure(entry))
