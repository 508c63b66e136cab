"""Groups the small requests to one route that arrive in one iteration of the event loop.

No request waits for another, so groups grow with the load.
"""

import asyncio
import logging

from batchline.core.errors import BatchlineError
from batchline.core.system.reservations import Reservation
from inference.http.fastpath.header_cache import RequestHead
from inference.http.fastpath.joining import Caller
from inference.http.routes import MEMORY, Request
from inference.observability import tracing

logger = logging.getLogger(__name__)

# Kept this small, one group is read while a worker runs another.
_MAX_GROUP_SIZE = 32

# The groups that requests may still join, by their key.
_open: dict[str | None, list[Caller]] = {}


def coalesce(head: RequestHead, connection: Caller) -> None:
    """Add the connection's request to the group for its key, which will answer it."""
    group = _open.get(head.group_key)
    if group is None or len(group) == _MAX_GROUP_SIZE:
        group = _open[head.group_key] = []
        connection.spawn(_answer(head, group))
    group.append(connection)


async def _answer(head: RequestHead, group: list[Caller]) -> None:
    """Pass a group to the route's joiner, or its requests singly if memory is short.

    It runs as a task, which starts only after the loop has read all that had arrived.
    """
    if _open.get(head.group_key) is group:
        del _open[head.group_key]
    if len(group) == 1:
        return await group[0].answer()
    joiner = head.joiner
    assert joiner
    headers = [header for header in head.scope["headers"] if header[0] in joiner.HEADERS]
    request = Request({**head.scope, "headers": headers}, asyncio.Future, head.params, b"")
    tracing.pass_over()
    with Reservation(MEMORY) as reservation:
        try:
            reservation.admit(sum([len(connection.body) for connection in group]))
        except BatchlineError:
            for connection in group:
                connection.answer_alone()
            return
        try:
            await joiner(request).answer(group)
        except Exception:
            # Nothing says which of them have been answered.
            logger.exception("could not answer coalesced requests")
            for connection in group:
                connection.transport.close()
