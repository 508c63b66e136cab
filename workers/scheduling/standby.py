"""Keeps the engine going when a turn that runs in its own thread takes longer than expected."""

import threading
import time
from collections.abc import Callable

from workers.scheduling.slots import start_vital

_LOOK_SECONDS = 0.015
# After this many looks with no such turn, the thread sleeps until there is one.
_QUIET_LOOKS = 200


class Standby:
    """A thread that calls `step` again and again once a `with` block has lasted for too long."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step
        # It is odd inside a block.
        self._count = 0
        self._overdue = -1
        self._awake = threading.Event()
        start_vital("standby", self._watch)

    @property
    def needed(self) -> bool:
        return self._count == self._overdue

    def __enter__(self) -> None:
        self._count += 1
        if not self._awake.is_set():
            self._awake.set()

    def __exit__(self, *_: object) -> None:
        self._count += 1

    def _watch(self) -> None:
        quiet = 0
        while True:
            seen = self._count
            if quiet > _QUIET_LOOKS:
                self._awake.clear()
                if self._count == seen:
                    self._awake.wait()
                self._awake.set()
                quiet = 0
                continue
            time.sleep(_LOOK_SECONDS)
            quiet = quiet + 1 if self._count == seen and not seen % 2 else 0
            if seen % 2:
                self._overdue = seen
                while self.needed:
                    self._step()
