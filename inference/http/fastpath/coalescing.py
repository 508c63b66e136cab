"""Gathering the small requests of one route that may travel together.

Most of what a trip through Redis costs is the same for one request as for thirty. A request goes
at the end of the loop's turn, unless enough of its kin are under way to keep a worker busy. Then
it waits a moment for others.
"""

import asyncio
import logging
from collections.abc import Coroutine, Hashable
from typing import Any, Protocol

from batchline.core.errors import BatchlineError
from batchline.core.system.reservations import Reservation
from inference.http.fastpath.header_cache import RequestHead
from inference.http.routes import MEMORY, CoalescedRequest, Request

logger = logging.getLogger(__name__)

# One runs while the other is on its way.
_MAX_IN_FLIGHT = 2
_MAX_WAIT_SECONDS = 0.003
# Kept this small, one crowd is read while a worker runs another.
_MAX_GROUP_SIZE = 32


class CoalescingConnection(CoalescedRequest, Protocol):
    transport: asyncio.Transport

    async def answer(self) -> None: ...

    def spawn(self, job: Coroutine[Any, Any, None]) -> None: ...


class _RequestGroup:
    def __init__(self, head: RequestHead) -> None:
        self._head = head
        self._members: list[CoalescingConnection] = []
        self._in_flight = 0
        self._called = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, member: CoalescingConnection) -> None:
        self._members.append(member)
        if not self._called:
            self._call_or_wait()

    def _call_or_wait(self) -> None:
        if self._in_flight < _MAX_IN_FLIGHT or len(self._members) >= _MAX_GROUP_SIZE:
            self._call()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_MAX_WAIT_SECONDS, self._call)

    def _call(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._called, self._timer = True, None
        self._members[0].spawn(self._leave())

    async def _leave(self) -> None:
        """A task starts once the loop has read all that had come."""
        members, self._members = self._members[:_MAX_GROUP_SIZE], self._members[_MAX_GROUP_SIZE:]
        self._called = False
        self._in_flight += 1
        if self._members:
            self._call_or_wait()
        try:
            await (members[0].answer() if len(members) == 1 else self._answer(members))
        finally:
            self._in_flight -= 1
            if self._members and not self._called:
                self._call_or_wait()
            elif not self._members and not self._in_flight:
                del _groups[self._head.group_key]

    async def _answer(self, members: list[CoalescingConnection]) -> None:
        head, coalescing = self._head, self._head.route.coalescing
        assert coalescing
        headers = [header for header in head.scope["headers"] if header[0] in coalescing.headers]
        request = Request({**head.scope, "headers": headers}, asyncio.Future, head.params, b"")
        with Reservation(MEMORY) as reservation:
            try:
                reservation.admit(sum([len(member.body) for member in members]))
            except BatchlineError:
                for member in members:
                    member.answer_alone()
                return
            try:
                await coalescing.handler(request, members)
            except Exception:
                # Nothing says which of them have been answered.
                logger.exception("could not answer a crowd")
                for member in members:
                    member.transport.close()


_groups: dict[Hashable, _RequestGroup] = {}


def coalesce(head: RequestHead, member: CoalescingConnection) -> None:
    group = _groups.get(head.group_key)
    if group is None:
        group = _groups[head.group_key] = _RequestGroup(head)
    group.add(member)
