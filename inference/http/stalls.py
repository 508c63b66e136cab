"""Closes the connections of callers that have stalled, with one timer for all connections."""

import asyncio
from dataclasses import dataclass
from typing import Literal, Protocol

from batchline.core.system.reservations import MemoryBudget

_CHECKS_PER_SILENCE = 12
# A connection that moves less than this between two checks is slow.
_SLOW_BYTES = 2**16
# What a connection may buffer before a reservation counts it: a head, or a small body.
_BUFFERED_BYTES = 2**16

# What a connection waits for. "caller": the rest of a request, or for a reply to be read.
# "request": the next request. "server": the server's own work, which is never a stall.
Awaited = Literal["caller", "request", "server"]


class WatchedConnection(Protocol):
    """What `StallMonitor` needs to know about a connection."""

    transport: asyncio.Transport
    # A running count of bytes, which grows while the connection makes progress.
    moved: int

    def awaited(self) -> Awaited: ...

    def reserved_bytes(self) -> int: ...


@dataclass(slots=True)
class _Progress:
    moved: int = 0
    unsent: int = 0
    awaited: Awaited = "server"
    silent_checks: int = 0


class StallMonitor:
    """Checks every connection at intervals, and aborts those that are silent for too long.

    Time is counted in checks, not seconds, so a busy event loop does not make callers seem silent.
    """

    def __init__(self, budget: MemoryBudget, silence_seconds: float, idle_seconds: float) -> None:
        self._budget = budget
        self._interval = silence_seconds / _CHECKS_PER_SILENCE
        idle_checks = idle_seconds / self._interval
        self._allowed_checks = {"caller": _CHECKS_PER_SILENCE, "request": idle_checks}
        self._seen: dict[WatchedConnection, _Progress] = {}
        self._refusals = 0
        asyncio.get_running_loop().call_later(self._interval, self._check)

    def watch(self, connection: WatchedConnection) -> None:
        self._seen[connection] = _Progress()

    def forget(self, connection: WatchedConnection) -> None:
        del self._seen[connection]

    def _check(self) -> None:
        asyncio.get_running_loop().call_later(self._interval, self._check)
        slow = []
        for connection, seen in list(self._seen.items()):
            unsent = connection.transport.get_write_buffer_size()
            awaited = "caller" if unsent else connection.awaited()
            moved = connection.moved - seen.moved + abs(unsent - seen.unsent)
            unchanged = awaited == seen.awaited
            silent_checks = seen.silent_checks + 1 if unchanged and not moved else 0
            self._seen[connection] = _Progress(connection.moved, unsent, awaited, silent_checks)
            if awaited != "server" and silent_checks >= self._allowed_checks[awaited]:
                connection.transport.abort()
            elif awaited == "caller" and unchanged and moved < _SLOW_BYTES:
                slow.append((max(connection.reserved_bytes(), _BUFFERED_BYTES), connection))
        self._free_memory(slow)

    def _free_memory(self, slow: list[tuple[int, WatchedConnection]]) -> None:
        """Abort slow connections, largest first, until they hold a quarter of the budget.

        This happens only if calls were refused for lack of memory since the last check, or if slow
        connections hold more than the whole budget.
        """
        budget, held = self._budget, sum(size for size, _ in slow)
        refused, self._refusals = budget.refusals > self._refusals, budget.refusals
        if refused or held > budget.total:
            slow.sort(key=lambda pair: pair[0])
            while held > budget.total // 4:
                size, connection = slow.pop()
                connection.transport.abort()
                held -= size
