"""Groups small concurrent requests to one route, so that they are queued together.

A trip through Redis costs about the same for one request as for thirty. A group is sent at the end
of the event loop's iteration. If enough groups with its key are in flight to keep a worker busy, it
first waits a moment for more requests.
"""

import asyncio
import logging
from collections.abc import Hashable
from typing import Any

from batchline.core.errors import BatchlineError
from batchline.core.system.reservations import Reservation
from inference.http.fastpath.header_cache import RequestHead
from inference.http.fastpath.joining import Caller, Joiner
from inference.http.routes import MEMORY, Request
from inference.observability import tracing

logger = logging.getLogger(__name__)

# A worker runs one group while the next is on its way to the queue.
_MAX_IN_FLIGHT = 2
_MAX_WAIT_SECONDS = 0.003
# Kept this small, one group is read while a worker runs another.
_MAX_GROUP_SIZE = 32


class _RequestGroup:
    """Collects the requests that share a group key, and decides when to send them."""

    def __init__(self, head: RequestHead) -> None:
        self._head = head
        self._waiting: list[Caller] = []
        self._in_flight = 0
        self._scheduled = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, connection: Caller) -> None:
        self._waiting.append(connection)
        if not self._scheduled:
            self._schedule_or_wait()

    def _schedule_or_wait(self) -> None:
        if self._in_flight < _MAX_IN_FLIGHT or len(self._waiting) >= _MAX_GROUP_SIZE:
            self._schedule()
        elif self._timer is None:
            # Requests that will each be answered alone have nothing to wait for.
            if self._joiner().version() is None:
                self._schedule()
                return
            self._timer = asyncio.get_running_loop().call_later(_MAX_WAIT_SECONDS, self._schedule)

    def _joiner(self) -> Joiner[Any]:
        head, joiner = self._head, self._head.joiner
        assert joiner
        headers = [header for header in head.scope["headers"] if header[0] in joiner.HEADERS]
        return joiner(Request({**head.scope, "headers": headers}, asyncio.Future, head.params, b""))

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._scheduled, self._timer = True, None
        self._waiting[0].spawn(self._run())

    async def _run(self) -> None:
        """Answer the waiting requests, up to the size of one group.

        It runs as a task, which starts only after the loop has read all that had arrived.
        """
        connections = self._waiting[:_MAX_GROUP_SIZE]
        self._waiting = self._waiting[_MAX_GROUP_SIZE:]
        self._scheduled = False
        self._in_flight += 1
        if self._waiting:
            self._schedule_or_wait()
        try:
            await (connections[0].answer() if len(connections) == 1 else self._answer(connections))
        finally:
            self._in_flight -= 1
            if self._waiting and not self._scheduled:
                self._schedule_or_wait()
            elif not self._waiting and not self._in_flight:
                del _groups[self._head.group_key]

    async def _answer(self, connections: list[Caller]) -> None:
        """Pass the requests to the route's joiner, or singly if memory is short."""
        tracing.pass_over()
        with Reservation(MEMORY) as reservation:
            try:
                reservation.admit(sum([len(connection.body) for connection in connections]))
            except BatchlineError:
                for connection in connections:
                    connection.answer_alone()
                return
            try:
                await self._joiner().answer(connections)
            except Exception:
                # Nothing says which of them have been answered.
                logger.exception("could not answer coalesced requests")
                for connection in connections:
                    connection.transport.close()


_groups: dict[Hashable, _RequestGroup] = {}


def coalesce(head: RequestHead, connection: Caller) -> None:
    """Add the connection's request to the group for its key, which will answer it."""
    group = _groups.get(head.group_key)
    if group is None:
        group = _groups[head.group_key] = _RequestGroup(head)
    group.add(connection)
