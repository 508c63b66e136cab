"""Extends uvicorn's HTTP/1.1 protocol with limits on what a connection may hold or wait for.

uvicorn is handed one request at a time. Left alone, it would queue any number of pipelined
requests, and tell only the last of them about a hang-up.
"""

import asyncio
import re
from functools import cache

import httptools
from django.conf import settings
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from inference.http.routes import MEMORY
from inference.http.stalls import Awaited, StallMonitor

_MAX_HEAD_BYTES = 2**16
# Closing with bytes unread resets the connection, which could take a refusal with it.
_MAX_IGNORED_BYTES = 2**22
# Reading goes on until this much waits, so that a hang-up behind a few requests is seen.
_EARLY_BYTES = 2**16
# Where a head or a chunked body may end, also if that empty line began in the bytes before.
_EMPTY_LINE = re.compile(rb"\A\n\r\n|\A\r?\n|\r\n\r\n")


class _BoundedFlowControl(FlowControl):
    """Keeps reading paused while `full` is set, even if a request listens for a hang-up."""

    full = False

    def resume_reading(self) -> None:
        if not self.full:
            super().resume_reading()


@cache
def _stall_monitor(idle_seconds: float) -> StallMonitor:
    return StallMonitor(MEMORY, settings.BATCHLINE_SILENCE_SECONDS, idle_seconds)


class GeneralProtocol(HttpToolsProtocol):
    """Serves any request through the ASGI application, as a `stalls.WatchedConnection`."""

    flow: _BoundedFlowControl
    moved = 0
    # Bytes of later requests, which arrived before the current reply was sent.
    _early = b""
    # Whether a request has begun at all, and whether uvicorn is in the middle of one's bytes.
    _used = _parsing = False
    # What is missing of a body whose length is declared.
    _body_left = 0
    # Bytes in a row that were no body: a head, or a chunked body's extensions and trailers.
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _BoundedFlowControl(transport)
        _stall_monitor(self.timeout_keep_alive).watch(self)

    def connection_lost(self, exc: Exception | None) -> None:
        _stall_monitor(self.timeout_keep_alive).forget(self)
        self._early = b""
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Feed uvicorn the current request's bytes, and buffer those of later requests."""
        # The rest of a body that has been refused is no progress.
        if not (self._parsing and "method" in self.scope and self.cycle.response_complete):
            self.moved += len(data)
        at = 0
        while at < len(data) and not self.transport.is_closing():
            if self._early or not (self._parsing or self._is_free()):
                self._buffer_early(data[at:])
                return
            if self._body_left:
                end = at + self._body_left
            else:
                end = line.end() if (line := _EMPTY_LINE.search(data, at)) else len(data)
            self._parse(data[at:end])
            at = end

    def awaited(self) -> Awaited:
        if (self._parsing and "method" not in self.scope) or self._head_bytes > _MAX_HEAD_BYTES:
            return "caller"
        if self.cycle and not self.cycle.response_complete:
            asked = not (self.flow.read_paused or self.cycle.waiting_for_100_continue)
            return "caller" if self._parsing and asked else "server"
        return "request" if self._used and not self._parsing else "caller"

    def reserved_bytes(self) -> int:
        reservation = self.cycle and self.cycle.scope["state"].get("reservation")
        return reservation.size if reservation else 0

    def on_message_begin(self) -> None:
        self._used = self._parsing = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._body_left = int(dict(self.headers).get(b"content-length", 0))
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_left = 0, max(self._body_left - len(body), 0)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._parsing, self._head_bytes, self._body_left = False, 0, 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._early:
            self.loop.call_soon(self._read_early)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.moved += _EARLY_BYTES
        if self._early:
            self.loop.call_soon(self._read_early)

    def _should_upgrade(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        """Decline any upgrade, such as h2c. The parser would skip the body, so it starts again."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b:%b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        super().data_received(b"\r\n".join([*lines, b"", b""]))

    def _is_free(self) -> bool:
        """Return whether the next request may begin. It waits while replies go unread."""
        return not self.flow.write_paused and (self.cycle is None or self.cycle.response_complete)

    def _parse(self, piece: bytes) -> None:
        """Pass `piece` to uvicorn's parser, or reply 431 if the head has grown too long."""
        in_body = self._parsing and "method" in self.scope
        before, self._head_bytes = self._head_bytes, self._head_bytes + len(piece)
        if in_body or self._head_bytes <= _MAX_HEAD_BYTES:
            super().data_received(piece)
        if self._head_bytes > (_MAX_HEAD_BYTES if in_body else _MAX_IGNORED_BYTES):
            self.transport.abort()
        elif before <= _MAX_HEAD_BYTES < self._head_bytes:
            text = b"The request line and headers are longer than %d bytes." % _MAX_HEAD_BYTES
            head = b"content-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[431] + head % len(text) + text)
            self.transport.write_eof()

    def _buffer_early(self, data: bytes) -> None:
        self._early += data
        if len(self._early) > _EARLY_BYTES:
            self.flow.full = True
            self.flow.pause_reading()

    def _read_early(self) -> None:
        if self._early and self._is_free() and not self.transport.is_closing():
            early, self._early, self.flow.full = self._early, b"", False
            self.flow.resume_reading()
            self.data_received(early)
