"""Times batches of several sizes for `batchline tune`, and tries the best one under load."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from batchline.client.interfaces import Data, TuningSubject
from batchline.core.errors import BadRequest

_FEWEST_CALLS = 5
# Throughput within this share of the best is a tie, since timings vary that much.
_TIE = 0.05
# How many settings are tried under load, and the shares of its throughput that each is offered.
_MOST_TRIED = 3
_LOADS = (0.8, 0.6, 0.4, 0.2, 0.05)
# A load has enough items for a p99, and enough batches' worth for a backlog to form.
_FEWEST_ITEMS, _FEWEST_BATCHES, _MOST_ITEMS = 200, 20, 100_000
# A longer wait for the next item is cut short, or a slow model's light load would take minutes.
_LONGEST_IDLE_SECONDS = 0.02

# Given a size, it prepares the next batch, and returns a function that runs it.
Prepare = Callable[[int], Callable[[], object]]


class Point(msgspec.Struct, frozen=True):
    """The timing of one batch size and thread count. `threads` is None if it was not varied."""

    threads: int | None
    max_items: int
    calls: int
    items_per_second: float
    batch_p50_ms: float
    batch_p99_ms: float
    # Until it is measured, twice a batch's: an item waits for the one that it missed, and its own.
    item_p99_ms: float
    # The rate and the number of the items on which `item_p99_ms` was measured, if it was.
    load_per_second: float | None = None
    load_items: int | None = None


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
    load = lru_cache(maxsize=1)(subject.load)
    for count in threads or subject.thread_counts():
        progress(f"timing {subject.name}" + f" on {count} threads" * bool(count))
        points += sweep(load(count), count, sizes, seconds, p99_ms)

    def try_out(point: Point) -> Point:
        for share in _LOADS:
            rate = share * point.items_per_second
            progress(f"trying batches of up to {point.max_items} on {rate:,.1f} items a second")
            point = under_load(load(point.threads), point, rate, 2 * seconds)
            if point.item_p99_ms <= p99_ms:
                break
        return point

    chosen = _first_proven(points, p99_ms, subject.threads, try_out)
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
    prepare: Prepare,
    threads: int | None,
    sizes: Sequence[int],
    seconds: float,
    p99_ms: float,
) -> Iterator[Point]:
    """Time each size for `seconds`, from the smallest, until one is far too slow for `p99_ms`.

    A size's first batch is not counted.
    """
    for size in sorted(sizes):
        prepare(size)()
        began, calls = time.perf_counter(), list[float]()
        while len(calls) < _FEWEST_CALLS or time.perf_counter() - began < seconds:
            calls.append(_time_batch(prepare, size) * 1000)
        p50, p99 = np.percentile(calls, [50, 99], method="higher").tolist()
        rate = size * 1000 / float(np.mean(calls))
        yield Point(threads, size, len(calls), rate, p50, p99, 2 * p99)
        if p50 > p99_ms:
            return


def under_load(prepare: Prepare, point: Point, rate: float, seconds: float) -> Point:
    """Return `point` with the p99 of items that arrive at random, `rate` a second on average.

    As on a worker, each batch takes the items that wait, up to `max_items`. An item's time counts
    from when it was due, so a slow batch delays no arrival. Preparing a batch is not counted.
    """
    count = max(
        min(int(rate * seconds), _MOST_ITEMS), _FEWEST_ITEMS, _FEWEST_BATCHES * point.max_items
    )
    due = np.random.default_rng(0).exponential(1 / rate, count).cumsum()
    answered = np.empty(count)
    now, first = 0.0, 0
    prepare(point.max_items)()
    while first < count:
        if due[first] > now:
            time.sleep(min(due[first] - now, _LONGEST_IDLE_SECONDS))
            now = due[first]
        size = min(int(due.searchsorted(now, "right")) - first, point.max_items)
        now += _time_batch(prepare, size)
        answered[first : first + size] = now
        first += size
    p99_ms = float(np.percentile(answered - due, 99, method="higher")) * 1000
    return replace(point, item_p99_ms=p99_ms, load_per_second=rate, load_items=count)


def _time_batch(prepare: Prepare, size: int) -> float:
    run = prepare(size)
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _first_proven(
    points: list[Point], p99_ms: float, threads: int | None, try_out: Callable[[Point], Point]
) -> Point | None:
    """Try the best points in turn, and return the first that meets `p99_ms` under load.

    Each one's measurement takes its place in `points`. If no estimate fits, the quickest is tried.
    """
    point: Point | None
    point = choose(points, p99_ms, threads) or min(points, key=lambda each: each.item_p99_ms)
    for _ in range(_MOST_TRIED):
        if point is None:
            break
        points[points.index(point)] = tried = try_out(point)
        if tried.item_p99_ms <= p99_ms:
            return tried
        point = choose(points, p99_ms, threads)
    return None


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
