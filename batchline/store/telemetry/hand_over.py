"""Takes counts and failures out of a pool's own Redis, since they are read from the main one."""

import msgspec
import redis.asyncio

from batchline.store.scripts import Script
from batchline.store.telemetry.counters import Counters
from batchline.store.telemetry.failure_log import FailureBuffer, decode_failure

_HAND_OVER = Script("hand_over")


async def hand_over(
    client: redis.asyncio.Redis, counters: Counters, failures: FailureBuffer
) -> None:
    """Move what this Redis has gathered into a process's buffers. Only one process gets each."""
    left = 1
    while left:
        versions, logged, left = await _HAND_OVER.run_async(client, {})
        for version, totals, bins in versions:
            counts = counters.of(version.decode())
            for field, amount in zip(totals[::2], totals[1::2], strict=True):
                counts[field.decode()] += int(amount)
            for packed in bins:
                counts.update({f"bin:{at}": n for at, n in msgspec.msgpack.decode(packed).items()})
        for entry in logged:
            failures.add(decode_failure(entry))
