"""uvicorn's HTTP/1.1 protocol, with a shorter way for ordinary POSTs to inference routes.

uvicorn spends more on a small request than batchline does, most of it on being general and on
writing the head and the body apart. Everything unusual still takes uvicorn's own way.
"""

import asyncio
import math
from functools import lru_cache
from typing import Any

from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from inference.http.edge import CACHED_PATH_LENGTH, Reply, Request, Route, find_route
from inference.urls import ROUTES

# A larger body is written apart from its head, so that it is not copied.
_JOIN_BYTES = 2**14
_MAX_HEAD_BYTES = 2**16


@lru_cache(maxsize=4096)
def _post_route(url: bytes) -> tuple[Route, dict[str, Any], dict[str, Any]] | None:
    """For a plain path: its route, the route's parameters, and the rest of an ASGI scope."""
    if not url.isascii() or any(mark in url for mark in b"?%#"):
        return None
    found = find_route(ROUTES, "POST", url.decode())
    scope = {"method": "POST", "path": url.decode(), "raw_path": url, "query_string": b""}
    return found and (*found, scope)


@lru_cache(maxsize=1)
def _header_lines(*headers: tuple[bytes, bytes]) -> bytes:
    return b"".join(b"%b: %b\r\n" % header for header in headers)


class _Cycle(RequestResponseCycle):
    """uvicorn's record of a request, with what is the same for every ordinary one on the class."""

    access_log = disconnected = waiting_for_100_continue = False
    response_started = response_complete = False
    keep_alive = more_body = True
    chunked_encoding = None
    expected_content_length = 0
    task: asyncio.Task[None]

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        self.scope = protocol.scope
        self.transport = protocol.transport
        self.flow = protocol.flow
        self.logger = protocol.logger
        self.default_headers = protocol.server_state.default_headers
        self.on_response = protocol.on_response_complete
        self.message_event = asyncio.Event()
        self.body = bytearray()

    def write_at_once(self, reply: Reply) -> bool:
        """False if this reply needs more than one plain write."""
        body = reply.body
        if not isinstance(body, bytes) or len(body) > _JOIN_BYTES or reply.headers:
            return False
        if self.disconnected or self.flow.write_paused or not self.keep_alive:
            return False
        self.transport.write(
            b"%b%bcontent-type: %b\r\ncontent-length: %d\r\n\r\n%b"
            % (
                STATUS_LINE[reply.status],
                _header_lines(*self.default_headers),
                reply.content_type.encode(),
                len(body),
                body,
            )
        )
        self.response_started = self.response_complete = True
        return True


class QuickProtocol(HttpToolsProtocol):
    _head_bytes = 0
    # One timer a connection looks for idleness, where uvicorn sets and cancels one a request.
    _idle_timer: asyncio.TimerHandle | None = None
    _heard = False

    def connection_lost(self, exc: Exception | None) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if self._heard or not self.cycle.response_complete:
            self._heard = False
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
        else:
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        """uvicorn would keep an endless request line or header, from anyone."""
        before, self._heard = self.scope, True
        HttpToolsProtocol.data_received(self, data)
        if self.scope is not None and "method" not in self.scope:
            self._head_bytes = self._head_bytes + len(data) if self.scope is before else 0
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response("The request line and headers are too long.")

    def on_headers_complete(self) -> None:
        parser = self.parser
        ordinary = (
            parser.get_method() == b"POST"
            and (self.cycle is None or self.cycle.response_complete)
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and not (self.expect_100_continue or parser.should_upgrade())
            and self.deadline == math.inf
        )
        found = ordinary and len(self.url) <= CACHED_PATH_LENGTH and _post_route(self.url)
        if not found:
            super().on_headers_complete()
            return
        self.scope.update(found[2])  # type: ignore[typeddict-item]
        self.cycle = cycle = _Cycle(self)
        cycle.task = self.loop.create_task(self._answer(cycle, found[0], found[1]))
        self.tasks.add(cycle.task)

    async def _answer(self, cycle: Any, route: Route, params: dict[str, Any]) -> None:
        whole = None if cycle.more_body else bytes(cycle.body)
        if whole is not None:
            cycle.body.clear()
        try:
            reply = await route.respond(Request(cycle.scope, cycle.receive, params, whole))
            if not cycle.write_at_once(reply):
                await reply.send(cycle.send)
            elif self.pipeline or self.flow.read_paused:
                self.on_response_complete()
            elif self._idle_timer is None:
                self._close_if_idle()
        except Exception:
            self.logger.exception("could not send a reply")
        finally:
            self.tasks.discard(cycle.task)
            if not cycle.response_complete:
                self.transport.close()
