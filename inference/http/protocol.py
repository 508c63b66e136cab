"""uvicorn's HTTP/1.1 protocol, with a shorter way for ordinary POSTs to inference routes.

uvicorn spends more on a small request than batchline does, most of it on being general. Everything
unusual still takes uvicorn's own way, and a connection may go from one way to the other.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from inference.http import crowds, heads
from inference.http.edge import Reply, Request
from inference.http.filling import Filling
from inference.http.heads import Head

# A larger body is in no crowd, and is written apart from its head so that it is not copied.
_SMALL_BYTES = 2**15
# With more than this still to come, a body is worth reading into its place.
_FILLED_BYTES = 2**16
_MAX_HEAD_BYTES = 2**16


class QuickProtocol(HttpToolsProtocol):
    """While `_head` is set, the short way has the connection. It is a `crowds.Connection` too."""

    body = b""
    _head: Head | None = None
    # The body so far, while bytes of it are missing: a small one, or a large one.
    _chunks: list[bytes]
    _filling: Filling | None = None
    _missing = 0
    # What came before the reply was sent.
    _early = b""
    _closing = False
    # Whether uvicorn is in the middle of a request's bytes, and how much of its head has come.
    _parsing = False
    _head_bytes = 0
    # One timer a connection looks for idleness, where uvicorn sets and cancels one a request.
    _idle_timer: asyncio.TimerHandle | None = None
    _heard = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._lost = asyncio.Event()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._missing:
            self._filling = None
        self._lost.set()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._closing = True
        if self._head is None:
            super().shutdown()

    def data_received(self, data: bytes) -> None:
        self._heard = True
        if self._head:
            self._take_more(self._head, data)
            return
        between = not self._parsing and (self.cycle is None or self.cycle.response_complete)
        # A client that does not read its replies is left to uvicorn, which stops reading from it.
        usual = between and not self.flow.write_paused and self.deadline == math.inf
        if usual and data.startswith(b"POST "):
            end = data.find(b"\r\n\r\n", 0, heads.MAX_BYTES) + 4
            head = end > 3 and heads.read_head(data[:end])
            missing = head.body_bytes - len(data) + end if head else -1
            if head and (missing == 0 or (missing > 0 and head.is_welcome())):
                self._head = head
                if self._idle_timer is None or self.timeout_keep_alive_task:
                    self._watch_idleness()
                if missing > _FILLED_BYTES:
                    self._missing = missing
                    start = memoryview(data)[end:]
                    self._filling = Filling(self.transport, start, head.body_bytes, self._fill)
                elif missing:
                    self._chunks, self._missing = [data[end:]], missing
                else:
                    self._begin(head, data[end:])
                return
        self._take_uvicorns_way(data)

    def on_message_begin(self) -> None:
        self._parsing, self._head_bytes = True, -1
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._parsing = False
        super().on_message_complete()

    def has_left(self) -> bool:
        return self._lost.is_set()

    def answer_alone(self) -> None:
        self.spawn(self.answer())

    def reply(self, reply: Reply) -> None:
        body = reply.body
        if self.transport.is_closing():
            return
        if isinstance(body, bytes) and len(body) <= _SMALL_BYTES:
            self.transport.write(self._start(reply, b"content-length: %d" % len(body)) + body)
        else:
            assert not isinstance(body, AsyncGenerator)
            chunks: list[Any] = [body] if isinstance(body, bytes) else body
            size = sum(memoryview(chunk).nbytes for chunk in chunks)
            self.transport.writelines([self._start(reply, b"content-length: %d" % size), *chunks])
        self._end()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._head is None and self._early:
            self.loop.call_soon(self._go_on)

    def _take_uvicorns_way(self, data: bytes) -> None:
        """uvicorn would keep an endless request line or header, from anyone."""
        super().data_received(data)
        if self._parsing and "method" not in self.scope:
            # The first piece may also hold the end of the request before.
            self._head_bytes += len(data) if self._head_bytes >= 0 else 1
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response("The request line and headers are too long.")

    def _take_more(self, head: Head, data: bytes) -> None:
        if missing := self._missing:
            self._chunks.append(data[:missing])
            self._missing, data = max(missing - len(data), 0), data[missing:]
            if not self._missing:
                self._begin(head, b"".join(self._chunks))
                self._chunks.clear()
        if data:
            self._early += data
            self.flow.pause_reading()

    def _fill(self, missing: int) -> None:
        self._heard, self._missing = True, missing
        if not missing:
            self.answer_alone()

    def _begin(self, head: Head, body: bytes) -> None:
        self.body = body
        if head.kin is None or len(body) > _SMALL_BYTES:
            self.answer_alone()
        else:
            crowds.gather(head, self)

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(job)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def answer(self) -> None:
        head, body, self.body = self._head, self.body, b""
        assert head
        if self._filling:
            body, self._filling = self._filling.take(), None
        try:
            reply = await head.route.respond(Request(head.scope, self._receive, head.params, body))
            if isinstance(reply.body, AsyncGenerator):
                await self._stream(reply, reply.body)
            else:
                self.reply(reply)
        except BaseException as error:
            self.transport.close()
            if not isinstance(error, Exception):
                raise
            self.logger.exception("could not send a reply")

    async def _receive(self) -> Any:
        await self._lost.wait()
        return {"type": "http.disconnect"}

    async def _stream(self, reply: Reply, chunks: AsyncGenerator[bytes, None]) -> None:
        async with aclosing(chunks):
            await self._write(self._start(reply, b"transfer-encoding: chunked"))
            async for chunk in chunks:
                if chunk:
                    await self._write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        await self._write(b"0\r\n\r\n")
        self._end()

    async def _write(self, data: bytes) -> None:
        await self.flow.drain()
        if not self.transport.is_closing():
            self.transport.write(data)

    def _start(self, reply: Reply, length: bytes) -> bytes:
        more = b"connection: close\r\n" if self._closing else b""
        for name, value in reply.headers.items():
            if not value.isprintable():
                raise ValueError(f"the header {name} has a control character")
            more += b"%b: %b\r\n" % (name.lower().encode(), value.encode("latin-1"))
        for header in self.server_state.default_headers:
            more += b"%b: %b\r\n" % header
        status, label = STATUS_LINE[reply.status], reply.content_type.encode()
        return b"%b%bcontent-type: %b\r\n%b\r\n\r\n" % (status, more, label, length)

    def _end(self) -> None:
        self._head, self.body = None, b""
        if self._closing:
            self.transport.close()
        elif self._early and not self.flow.write_paused:
            self.loop.call_soon(self._go_on)

    def _go_on(self) -> None:
        if self._early and self._head is None and not self.transport.is_closing():
            early, self._early = self._early, b""
            self.flow.resume_reading()
            self.data_received(early)

    def _watch_idleness(self) -> None:
        self._unset_keepalive_if_required()
        if self._idle_timer is None:
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        answering = self._head and not self._missing
        if self._heard or answering or (self.cycle and not self.cycle.response_complete):
            self._heard = False
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
        else:
            self.transport.close()
