"""Times batches of several sizes for `batchline tune`, and chooses the best one."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from batchline.client.interfaces import Data, TuningSubject
from batchline.core.errors import BadRequest

_FEWEST_CALLS = 5
# Throughput within this share of the best is a tie, since timings vary that much.
_TIE = 0.05


class Point(msgspec.Struct, frozen=True):
    """The timing of one batch size and thread count. `threads` is None if it was not varied."""

    threads: int | None
    max_items: int
    calls: int
    items_per_second: float
    batch_p50_ms: float
    batch_p99_ms: float
    # An item that just misses a batch waits for that one, and then for its own.
    item_p99_ms: float


def tune_subject(
    subject: TuningSubject,
    p99_ms: float,
    sizes: Sequence[int],
    threads: Sequence[int],
    seconds: float,
    apply: bool,
    progress: Callable[[str], object],
) -> Data:
    """Time a version, and return the report with its proposal. With `apply`, make that change."""
    if threads and subject.threads is None:
        problem = f"the threads of {subject.name} cannot be set, in its runtime or from here"
        raise BadRequest(problem, "--threads")
    sizes = sizes_up_to(sizes, subject.most_items)
    points: list[Point] = []
    for count in threads or subject.thread_counts():
        progress(f"timing {subject.name}" + f" on {count} threads" * bool(count))
        points += sweep(subject.load(count), count, sizes, seconds, p99_ms)
    chosen = choose(points, p99_ms, subject.threads)
    changes: dict[str, Any] = {}
    if chosen:
        changes["batching"] = {"max_items": chosen.max_items, "max_delay_ms": 0}
        if chosen.threads != subject.threads:
            changes["runtime_options"] = {"threads": chosen.threads}
    return {
        "version": subject.name,
        "inputs": subject.inputs,
        "where": subject.where,
        "p99_ms": p99_ms,
        "points": msgspec.to_builtins(points),
        "chosen": msgspec.to_builtins(chosen),
        "proposal": changes or None,
        "applied_to": subject.apply(changes) if apply and chosen else None,
    }


def sweep(
    prepare: Callable[[int], Callable[[], object]],
    threads: int | None,
    sizes: Sequence[int],
    seconds: float,
    p99_ms: float,
) -> Iterator[Point]:
    """Time each size for `seconds`, from the smallest, until one is far too slow for `p99_ms`.

    `prepare(size)` gives a function that runs one batch. Its first call is not counted.
    """
    for size in sorted(sizes):
        run = prepare(size)
        run()
        moments = [time.perf_counter()]
        while len(moments) <= _FEWEST_CALLS or moments[-1] - moments[0] < seconds:
            run()
            moments.append(time.perf_counter())
        calls = np.diff(moments) * 1000
        p50, p99 = np.percentile(calls, [50, 99], method="higher").tolist()
        rate = size * 1000 / float(calls.mean())
        yield Point(threads, size, len(calls), rate, p50, p99, 2 * p99)
        if p50 > p99_ms:
            return


def choose(points: Sequence[Point], p99_ms: float, threads: int | None) -> Point | None:
    """Return the point with the most throughput within `p99_ms`, or None if none meets it.

    A tie goes to the present `threads`, and then to the lowest latency.
    """
    meeting = [point for point in points if point.item_p99_ms <= p99_ms]
    best = max((point.items_per_second for point in meeting), default=0)
    tied = [point for point in meeting if point.items_per_second >= (1 - _TIE) * best]
    return min(tied, key=lambda point: (point.threads != threads, point.item_p99_ms), default=None)


def sizes_up_to(sizes: Sequence[int], limit: int) -> list[int]:
    """Return the distinct sizes in order, with those over the limit lowered to it."""
    return sorted({min(size, limit) for size in sizes})
