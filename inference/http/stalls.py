"""Closing the connections whose callers have stalled, with one timer for them all."""

import asyncio
from dataclasses import dataclass
from typing import Literal, Protocol

from batchline.core.system.reservations import MemoryBudget

_LOOKS_A_SILENCE = 12
# A connection that moves less than this between two looks is slow.
_SLOW_BYTES = 2**16
# What a connection may buffer before a reservation counts it: a head, or a small body.
_BUFFERED_BYTES = 2**16

# The rest of a request or the reading of a reply; the next request; or the server's own work.
Awaited = Literal["caller", "request", "server"]


class WatchedConnection(Protocol):
    transport: asyncio.Transport
    # A running count of bytes, which grows while the connection makes progress.
    moved: int

    def awaited(self) -> Awaited: ...

    def reserved_bytes(self) -> int: ...


@dataclass(slots=True)
class _Seen:
    moved: int = 0
    unsent: int = 0
    awaited: Awaited = "server"
    silent_looks: int = 0


class Watchdog:
    """Time is counted in looks, so a busy event loop does not make callers seem silent."""

    def __init__(self, budget: MemoryBudget, silence_seconds: float, rest_seconds: float) -> None:
        self._budget = budget
        self._interval = silence_seconds / _LOOKS_A_SILENCE
        self._patience = {"caller": _LOOKS_A_SILENCE, "request": rest_seconds / self._interval}
        self._seen: dict[WatchedConnection, _Seen] = {}
        self._refusals = 0
        asyncio.get_running_loop().call_later(self._interval, self._look)

    def watch(self, connection: WatchedConnection) -> None:
        self._seen[connection] = _Seen()

    def forget(self, connection: WatchedConnection) -> None:
        del self._seen[connection]

    def _look(self) -> None:
        asyncio.get_running_loop().call_later(self._interval, self._look)
        slow = []
        for connection, seen in list(self._seen.items()):
            unsent = connection.transport.get_write_buffer_size()
            awaited = "caller" if unsent else connection.awaited()
            moved = connection.moved - seen.moved + abs(unsent - seen.unsent)
            unchanged = awaited == seen.awaited
            silent_looks = seen.silent_looks + 1 if unchanged and not moved else 0
            self._seen[connection] = _Seen(connection.moved, unsent, awaited, silent_looks)
            if awaited != "server" and silent_looks >= self._patience[awaited]:
                connection.transport.abort()
            elif awaited == "caller" and unchanged and moved < _SLOW_BYTES:
                slow.append((max(connection.reserved_bytes(), _BUFFERED_BYTES), connection))
        self._make_room(slow)

    def _make_room(self, slow: list[tuple[int, WatchedConnection]]) -> None:
        """While calls are refused, slow connections keep only a quarter of the budget."""
        budget, held = self._budget, sum(size for size, _ in slow)
        refused, self._refusals = budget.refusals > self._refusals, budget.refusals
        if refused or held > budget.total:
            slow.sort(key=lambda pair: pair[0])
            while held > budget.total // 4:
                size, connection = slow.pop()
                connection.transport.abort()
                held -= size
