"""Defines slots, each of which runs one turn at a time and delivers its results."""

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import redis

from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.consumer import Consumer
from batchline.store.queue.settlements import Settlement
from batchline.store.results.token_streams import StreamWriter
from batchline.store.telemetry.counters import Counters, add_counts
from workers.supervision.shared_state import Deadline

logger = logging.getLogger(__name__)

_COUNTS_SECONDS = 0.2
_RETRY_SECONDS = 0.1
# How long a stopping worker keeps trying to deliver results to a Redis that is away.
LAST_TRY_SECONDS = 5


class Slot:
    """What one turn needs beside its model: connections to Redis, counters and a deadline.

    `settlement` holds the results that Redis does not have yet. One thread uses a slot.
    """

    def __init__(
        self,
        client: redis.Redis,
        consumer: Consumer,
        deadline: Deadline,
        stopping: Callable[[], bool],
    ) -> None:
        self.consumer = consumer
        self.streams = StreamWriter(client, consumer.consumer)
        self.counters = Counters()
        self.deadline = deadline
        self.stopping = stopping
        self.settlement: Settlement | None = None
        # Set while it holds a finished turn's results.
        self.delivering = False
        self._client = client
        self._counted_at = 0.0

    def begin(self, queue: str) -> Settlement:
        """Deliver the present settlement, if there is one, and return a new one."""
        self.settle()
        self.settlement = Settlement(queue)
        return self.settlement

    def settle(self) -> bool:
        """Deliver the settlement. Return False if it is for an entry that was handed back."""
        still_mine = self.settlement is None or self.consumer.settle(self.settlement)
        self.settlement = None
        return still_mine

    def deliver(self) -> None:
        """Deliver a turn's results and wake the engine, trying again while Redis is away."""
        until = math.inf
        while self.delivering and time.monotonic() < until:
            try:
                self.consumer.settle_and_wake(self.settlement)
                self.settlement, self.delivering = None, False
            except REDIS_ERRORS:
                if self.stopping():
                    until = min(until, time.monotonic() + LAST_TRY_SECONDS)
                time.sleep(_RETRY_SECONDS)

    def send_counts(self, at_once: bool = False) -> None:
        if self.counters and (at_once or time.monotonic() - self._counted_at > _COUNTS_SECONDS):
            self._counted_at = time.monotonic()
            with suppress(*REDIS_ERRORS):
                add_counts(self._client, self.counters.take(everything=at_once))


class SlotThreads:
    """Runs functions in slots, each of which has a thread. A slot is added when none is free."""

    def __init__(self, make_slot: Callable[[], Slot]) -> None:
        self.slots: list[Slot] = []
        self._make_slot = make_slot
        self._free: list[queue.SimpleQueue[Callable[[Slot], None]]] = []

    @property
    def busy(self) -> int:
        return len(self.slots) - len(self._free)

    def run(self, function: Callable[[Slot], None]) -> None:
        """Start `function` in a free slot. One thread at a time may call this."""
        if self._free:
            inbox = self._free.pop()
        else:
            inbox, slot = queue.SimpleQueue(), self._make_slot()
            self.slots.append(slot)
            start_vital("slot", lambda: self._serve(slot, inbox))
        inbox.put(function)

    def _serve(self, slot: Slot, inbox: queue.SimpleQueue[Callable[[Slot], None]]) -> None:
        while True:
            try:
                function = inbox.get(timeout=_COUNTS_SECONDS if slot.counters else None)
            except queue.Empty:
                slot.send_counts(at_once=True)
                continue
            function(slot)
            del function
            slot.send_counts(at_once=slot.stopping())
            self._free.append(inbox)


def start_vital(name: str, target: Callable[[], None]) -> None:
    """Start a thread whose failure ends the process, since its entries would stay claimed."""

    def run() -> None:
        try:
            target()
        except BaseException:
            logger.exception("replacing this process: a %s failed", name)
            os._exit(1)

    threading.Thread(target=run, name=name, daemon=True).start()
