"""Limits the memory that a web process's calls hold, with one budget that each reserves from.

Code that is about to allocate much for a call reports it to `reserved()`, the call's reservation.
Outside a call, that does nothing.
"""

import threading
from contextvars import ContextVar

from batchline.core.errors import TooLarge, Unavailable

SETTING = "BATCHLINE_BODY_MEMORY_BYTES"
# A call holds its body, a copy on the way to a worker, and results that are often as large.
_COPIES = 3
# A body of up to this length reserves nothing until it is whole, so stalled ones use no budget.
UNRESERVED_BYTES = 2**16
# Only such calls may fill the whole budget, since any other reserves by merely naming a length.
_SMALL_BYTES = _COPIES * UNRESERVED_BYTES
_LARGE_BYTES = 2**23


class MemoryBudget:
    """Counts the bytes that all of a process's calls have reserved.

    The larger a call is, the less of the budget it may fill, so that small calls still get in.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.held = 0
        self.refusals = 0
        # Large bodies are decoded in threads.
        self.lock = threading.Lock()

    def ceiling(self, size: int, arriving: bool = False) -> int:
        """Return how full a call of this size may make the budget.

        A large call that is still `arriving` gets less, so that calls in progress can finish.
        """
        sixteenths = 16 if size <= _SMALL_BYTES else 15 if size <= _LARGE_BYTES else 14
        if arriving and size > _LARGE_BYTES:
            sixteenths = 12
        return self.total * sixteenths // 16


class Reservation:
    """One call's share of the budget. Inside its `with` block, `reserved()` returns it.

    Growing it raises Unavailable if other calls fill the budget, and TooLarge if it could never
    fit.
    """

    __slots__ = ("_budget", "_reply", "_token", "_used", "size")

    def __init__(self, budget: MemoryBudget | None) -> None:
        self._budget = budget
        self.size = self._used = self._reply = 0

    def __enter__(self) -> "Reservation":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self.release()

    def admit(self, body_bytes: int) -> None:
        """Reserve memory for a body of this total length, and for its usual copies."""
        if body_bytes * _COPIES > self.size:
            self._grow(body_bytes * _COPIES, arriving=True)
        if body_bytes > self._used:
            self._used = body_bytes

    def use(self, size: int) -> None:
        """Count bytes that the call holds until it ends."""
        self.expect(size)
        self._used += size

    def expect(self, size: int) -> None:
        """Reserve this much beyond what is used. Repeating the call reserves no more."""
        if self._used + size > self.size:
            self._grow(self._used + size)

    def expect_reply(self, size: int) -> None:
        """Count a part of the reply before it is encoded, to refuse one that could never fit."""
        self._reply += size
        if self._budget and self._reply > self._budget.ceiling(self._reply):
            raise _too_large("the reply", self._budget)

    def keep_only(self, size: int) -> None:
        """Resize the reservation to `size`, once the call holds nothing but its reply."""
        if size > self.size:
            self._grow(size)
        else:
            self.hold(size)

    def hold(self, size: int) -> None:
        """Count exactly this much, which is in memory already and so cannot be refused."""
        if budget := self._budget:
            with budget.lock:
                budget.held += size - self.size
                self.size = size

    def release(self) -> None:
        """Give everything back. A task that outlives the call is no longer counted."""
        if budget := self._budget:
            with budget.lock:
                budget.held -= self.size
                self._budget, self.size = None, 0

    def _grow(self, size: int, arriving: bool = False) -> None:
        budget = self._budget
        if budget is None:
            return
        ceiling = budget.ceiling(size, arriving)
        with budget.lock:
            if self._budget and budget.held + size - self.size <= ceiling:
                budget.held += size - self.size
                self.size = size
                return
        if size > ceiling:
            raise _too_large("this call", budget)
        budget.refusals += 1
        raise Unavailable(f"other calls fill the server's memory for bodies ({SETTING})")


def _too_large(what: str, budget: MemoryBudget) -> TooLarge:
    return TooLarge(
        f"{what} would take too much of the server's {budget.total} bytes for bodies; "
        f"send fewer items in a call, or raise {SETTING}"
    )


_current = ContextVar("reservation", default=Reservation(None))  # noqa: B039
reserved = _current.get
