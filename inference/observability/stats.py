"""Reads one version's lifetime totals, summed over all processes."""

import asyncio
from dataclasses import dataclass

from batchline.store.telemetry.counters import read_counts
from inference.observability.metrics import BATCH_SIZE, COMPUTE_TIME, QUEUE_TIME
from inference.serving.context import serving_context
from registry.redis_client import shared_redis


@dataclass(frozen=True)
class Totals:
    """The items, batches and time that Redis has counted for one version."""

    succeeded_items: int
    failed_items: int
    started_items: int
    # Summed over the started items.
    queue_seconds: float
    batches: int
    batched_items: int
    # Summed over the batches.
    compute_seconds: float


async def totals(model: str, number: int) -> Totals:
    """Return a version's totals, after flushing this process's counts.

    Other processes' counts may be up to a second behind.
    """
    await serving_context().flush_counts()
    version = f"{model}@{number}"
    counts = (await asyncio.to_thread(read_counts, shared_redis(), version)).get(version)
    if counts is None:
        return Totals(0, 0, 0, 0.0, 0, 0, 0.0)
    ended = sum(count for field, count in counts.items() if field.startswith("items:"))
    return Totals(
        succeeded_items=counts["items:ok"],
        failed_items=ended - counts["items:ok"],
        started_items=QUEUE_TIME.count(counts),
        queue_seconds=QUEUE_TIME.total(counts),
        batches=BATCH_SIZE.count(counts),
        batched_items=round(BATCH_SIZE.total(counts)),
        compute_seconds=COMPUTE_TIME.total(counts),
    )
