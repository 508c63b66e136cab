"""A web process's one budget for the memory of its calls, and each call's reservation in it.

Code that is about to hold much for a call tells `reserved()`. Outside a call, that does nothing.
"""

import threading
from contextvars import ContextVar
from typing import Self

from batchline.core.errors import TooLarge, Unavailable

SETTING = "BATCHLINE_BODY_MEMORY_BYTES"
# A call holds its body, a copy on the way to a worker, and results that are often as large.
_COPIES = 3
# A body of up to this length reserves nothing until it is whole, so stalled ones take no room.
UNRESERVED_BYTES = 2**16
# Only such calls may fill the whole budget, since any other reserves by merely naming a length.
_SMALL_BYTES = _COPIES * UNRESERVED_BYTES
_LARGE_BYTES = 2**23


class MemoryBudget:
    """The larger a call, the less of the budget it may fill, which leaves room for smaller ones."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.held = 0
        self.refusals = 0
        # Large bodies are decoded in threads.
        self.lock = threading.Lock()

    def ceiling(self, size: int, arriving: bool = False) -> int:
        """How full the budget may be with a call of this size. Calls under way go before new."""
        sixteenths = 16 if size <= _SMALL_BYTES else 15 if size <= _LARGE_BYTES else 14
        if arriving and size > _LARGE_BYTES:
            sixteenths = 12
        return self.total * sixteenths // 16


class Reservation:
    """What one call holds of a budget. As a context manager, it is the one that `reserved` gives.

    To grow raises Unavailable if other calls leave no room, and TooLarge if none could.
    """

    __slots__ = ("_budget", "_reply", "_token", "_used", "size")

    def __init__(self, budget: MemoryBudget | None) -> None:
        self._budget = budget
        self.size = self._used = self._reply = 0

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self.release()

    def admit(self, body_bytes: int) -> None:
        """Make room for a body of this length in all, and for what it usually becomes."""
        if body_bytes * _COPIES > self.size:
            self._grow(body_bytes * _COPIES, arriving=True)
        if body_bytes > self._used:
            self._used = body_bytes

    def use(self, size: int) -> None:
        """Count bytes that the call holds until it ends."""
        self.expect(size)
        self._used += size

    def expect(self, size: int) -> None:
        """Make room for this much beside what is used. Asking again adds nothing."""
        if self._used + size > self.size:
            self._grow(self._used + size)

    def expect_reply(self, size: int) -> None:
        """Count a part of the reply before it is encoded, to refuse one that could never fit."""
        self._reply += size
        if self._budget and self._reply > self._budget.ceiling(self._reply):
            raise _too_large("the reply", self._budget)

    def keep_only(self, size: int) -> None:
        """The call holds nothing but its reply, of this size."""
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
        """Give all back for good. A task that outlives the call is no longer counted."""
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
