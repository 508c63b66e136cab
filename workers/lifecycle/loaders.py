"""Runs a worker's loads in threads, a few at a time."""

import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import closing

from django.db import connection

from workers.supervision.shared_state import Deadline

_AT_ONCE = 4
# A load may spend minutes on a download or a build, so others wait only this long for it.
_PATIENCE_SECONDS = 1

Load = Callable[[Deadline], None]


class Loaders:
    """Runs each load in a thread, in order. A load gets a deadline that the watchdog enforces."""

    def __init__(self, deadlines: Iterable[Deadline]) -> None:
        self._waiting: queue.SimpleQueue[Load] = queue.SimpleQueue()
        self._deadlines: queue.SimpleQueue[Deadline] = queue.SimpleQueue()
        for deadline in deadlines:
            self._deadlines.put(deadline)
        self._turns = threading.Semaphore(_AT_ONCE)
        threading.Thread(target=self._dispatch, name="loaders", daemon=True).start()

    def submit(self, load: Load) -> None:
        self._waiting.put(load)

    def _dispatch(self) -> None:
        while True:
            load = self._waiting.get()
            arguments = load, self._deadlines.get(), self._turns.acquire(timeout=_PATIENCE_SECONDS)
            threading.Thread(target=self._run, args=arguments, name="loader", daemon=True).start()
            del load, arguments

    def _run(self, load: Load, deadline: Deadline, has_turn: bool) -> None:
        try:
            with closing(connection):
                load(deadline)
        finally:
            self._deadlines.put(deadline)
            if has_turn:
                self._turns.release()
