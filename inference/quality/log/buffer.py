"""Gathers finished requests in a process, and has threads of its own write them to the log.

A caller only adds to a list. What does not fit, or cannot be written, is dropped and counted.
"""

import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import redis
from django.conf import settings
from django.db import connection

from batchline.core.data.items import Block
from batchline.core.data.parameters import parameters_key
from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.settlements import Work
from batchline.store.results.stored_requests import take_for_log
from batchline.store.telemetry.counters import add_counts
from inference.quality.log.entry import FILE_BYTES, LogEntry, is_sampled
from registry.artifacts.ownership import check_owner
from registry.models import ModelVersion
from registry.redis_client import shared_redis

logger = logging.getLogger(__name__)

WRITTEN, DROPPED = "log_items:written", "log_items:dropped"
_SECONDS = 2
# Writing takes at most about this share of the time, however many versions log.
_BUSY_SHARE = 0.2
_OWNER_SECONDS = 60
# How long a process that stops waits for the store.
_LAST_SECONDS = 10
# About what Python's objects take for a request, a tensor, an item, and a text or an id.
_ENTRY_BYTES, _TENSOR_BYTES, _ITEM_BYTES, _TEXT_BYTES = 600, 200, 150, 60


class _Held(NamedTuple):
    entry: LogEntry
    rows: int
    size: int


class _Awaited(NamedTuple):
    """Claimed items of a stored request, which are held until Redis has their results."""

    # Of the Redis that holds the request.
    client: redis.Redis
    uid: str
    work: Work
    size: int


class LogBuffer:
    """Holds what one process has yet to log. Any thread may add to it, and none waits for a store.

    One thread writes. Another talks to Redis, so drops are counted even while a write hangs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By the version's uid and name.
        self._held: defaultdict[tuple[str, str], list[_Held]] = defaultdict(list)
        self._awaited: list[_Awaited] = []
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # It includes what is being written.
        self._bytes = 0
        self._filling = threading.Event()
        self._writing, self._collecting = threading.Lock(), threading.Lock()
        self._started = self._failing = False
        self._owner_checked = -math.inf

    def add(self, uid: str, version: str, entry: LogEntry) -> None:
        """Take a finished request of the version with this uid and name, if it is sampled."""
        ids, results = entry.request_ids, entry.results
        rows = len(results.errors) + sum([len(block.indexes) for block in results.blocks])
        if entry.percent < 100:
            rows = math.ceil(rows * sum([is_sampled(id, entry.percent) for id in ids]) / len(ids))
        if not rows:
            return
        size = _size(chain(entry.inputs, results.blocks)) + rows * _ITEM_BYTES
        size += len(entry.item_ids) * _TEXT_BYTES
        if results.errors:
            size += sum([len(error.message) for error in results.errors.values()])
        with self._lock:
            if self._admit(version, rows, size):
                self._held[uid, version].append(_Held(entry, rows, size))

    def await_results(self, client: redis.Redis, queue: str, work: Work) -> None:
        """Take claimed items of a stored request. They are logged with the results that Redis gets.

        Items may be claimed and run more than once. Redis gives their results to only one claimant.
        """
        size = _size([work.block])
        with self._lock:
            if self._admit(work.log_as, len(work.block), size):
                self._awaited.append(_Awaited(client, queue.partition(":")[0], work, size))

    def flush(self) -> None:
        """Write all that is held, as a process does before it stops. Give up if the store hangs."""

        def last() -> None:
            for step in (self._collect, self._write, self._collect):
                _attempt(step)
            connection.close()

        if self._started:
            thread = threading.Thread(target=last, name="log-flush", daemon=True)
            thread.start()
            thread.join(_LAST_SECONDS)

    def _admit(self, version: str, rows: int, size: int) -> bool:
        if not self._started:
            self._started = True
            for work in (self._keep_writing, self._keep_collecting):
                threading.Thread(target=work, name="log", daemon=True).start()
        limit = settings.BATCHLINE_LOG_BUFFER_BYTES
        if self._bytes + size > limit:
            self._counts[version][DROPPED] += rows
            return False
        self._bytes += size
        if self._bytes > limit // 4 and not self._filling.is_set():
            self._filling.set()
        return True

    def _release(self, version: str, size: int, outcome: str, rows: int) -> None:
        with self._lock:
            self._bytes -= size
            if rows:
                self._counts[version][outcome] += rows

    def _keep_writing(self) -> None:
        pause: float = _SECONDS
        while True:
            self._filling.wait(pause)
            self._filling.clear()
            began = time.monotonic()
            _attempt(self._write)
            pause = min(max((time.monotonic() - began) / _BUSY_SHARE, _SECONDS), 15 * _SECONDS)

    def _keep_collecting(self) -> None:
        while True:
            time.sleep(_SECONDS / 4)
            _attempt(self._collect)

    def _write(self) -> None:
        with self._writing:
            with self._lock:
                held, self._held = self._held, defaultdict(list)
            while held:
                (uid, name), waiting = held.popitem()
                for group in _by_file(waiting):
                    lost = 0 if self._store(uid, group) else sum(each.rows for each in group)
                    self._release(name, sum(each.size for each in group), DROPPED, lost)

    def _store(self, uid: str, group: list[_Held]) -> bool:
        """Write one file, and return whether that succeeded."""
        try:
            # A worker loads Arrow only if it logs.
            from inference.quality.log.writer import write

            # The database may have closed it since the last write, which may be long ago.
            if connection.connection and not connection.is_usable():
                connection.close()
            if time.monotonic() - self._owner_checked > _OWNER_SECONDS:
                check_owner()
                self._owner_checked = time.monotonic()
            if version := ModelVersion.objects.select_related("model").filter(uid=uid).first():
                self._release(str(version), 0, WRITTEN, write(version, [h.entry for h in group]))
        except Exception as error:
            if not self._failing:
                logger.warning("the prediction log drops items: %r", error, exc_info=error)
            self._failing = True
            connection.close()
            return False
        self._failing = False
        return True

    def _collect(self) -> None:
        """Fetch the results that stored requests have got, and send the counts."""
        with self._collecting:
            with self._lock:
                awaited, self._awaited = self._awaited[::-1], []
            still_open, away = [], set()
            try:
                while awaited:
                    try:
                        if awaited[-1].client in away or not self._fetch(awaited[-1]):
                            still_open.append(awaited[-1])
                    except REDIS_ERRORS:
                        away.add(awaited[-1].client)
                        continue
                    awaited.pop()
            finally:
                with self._lock:
                    self._awaited += still_open + awaited
            with self._lock:
                counts, self._counts = self._counts, defaultdict(Counter)
            try:
                add_counts(shared_redis(), counts)
            except REDIS_ERRORS:
                with self._lock:
                    for version, unsent in counts.items():
                        self._counts[version].update(unsent)

    def _fetch(self, awaited: _Awaited) -> bool:
        """Log awaited items if they all have results. Return False to be asked again."""
        client, uid, work, size = awaited
        found = take_for_log(client, work.request, work.block.indexes)
        if found == "open":
            return False
        self._release(work.log_as, size, DROPPED, len(work.block) if found == "expired" else 0)
        if not isinstance(found, str):
            header, results = found
            entry = LogEntry(
                [work.request],
                len(header.item_ids),
                [work.block],
                results,
                time.time() - (time.monotonic() - work.since),
                "stored",
                work.key,
                header.item_ids,
                excluded=header.log_excludes,
            )
            self.add(uid, work.log_as, entry)
        return True


def _attempt(step: Callable[[], None]) -> None:
    try:
        step()
    except Exception:
        logger.exception("the prediction log failed")


def _by_file(held: list[_Held]) -> Iterator[list[_Held]]:
    group: list[_Held] = []
    size = 0
    for each in held:
        if group and size + each.size > FILE_BYTES:
            yield group
            group, size = [], 0
        group.append(each)
        size += each.size
    yield group


def _size(blocks: Iterable[Block]) -> int:
    size = _ENTRY_BYTES
    for block in blocks:
        if block.parameters:
            size += len(parameters_key(block.parameters)) * len(block)
        for array in block.tensors.values():
            size += array.nbytes + _TENSOR_BYTES
            if array.dtype.hasobject:
                size += sum(map(len, array.flat)) + array.size * _TEXT_BYTES
    return size


BUFFER = LogBuffer()
