"""Serves ordinary POSTs to inference routes straight from the socket, without ASGI.

uvicorn spends more time on a small request than batchline does, mostly on being general. Any
unusual request still goes through uvicorn, and one connection may carry both kinds.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from batchline.core.errors import BatchlineError
from batchline.core.request_ids import REQUEST_ID_HEADER
from batchline.core.system.reservations import UNRESERVED_BYTES, Reservation
from inference.http.fastpath import coalescing, header_cache
from inference.http.fastpath.body_reader import BodyReader
from inference.http.fastpath.header_cache import RequestHead
from inference.http.routes import MEMORY, ROUTING, Reply, Request
from inference.http.stalls import Awaited
from inference.http.uvicorn_protocol import GeneralProtocol
from inference.observability import tracing
from inference.observability.tracing.http import sample

# A larger request is not coalesced. A larger reply is written apart from its head, to save a copy.
_SMALL_BYTES = 2**15
# With more than this still to come, a body is read by a `BodyReader`.
_BODY_READER_BYTES = 2**16


class FastPathProtocol(GeneralProtocol):
    """Serves ordinary POSTs itself, and hands every other request to `GeneralProtocol`.

    `_head` is set while a request is on the fast path.
    """

    body = b""
    _head: RequestHead | None = None
    # The body so far, while bytes of it are missing: a small one, or a large one.
    _part = b""
    _body_reader: BodyReader | None = None
    _missing = 0
    # For a large body while it arrives, or for a large reply until it has been read.
    _reservation: Reservation | None = None
    _closing = False
    _trace_id: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._lost = asyncio.Event()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._missing:
            self._part, self._body_reader = b"", None
        self._release()
        self._lost.set()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._closing = True
        if self._head is None:
            super().shutdown()

    def data_received(self, data: bytes) -> None:
        """Start or continue a request on the fast path, or pass the bytes to uvicorn."""
        if self._head:
            self._take_more(self._head, data)
            return
        between = not self._parsing and (self.cycle is None or self.cycle.response_complete)
        waiting = self._early or self._head_bytes or self.flow.write_paused
        if between and not waiting and self.deadline == math.inf and data.startswith(b"POST "):
            end = data.find(b"\r\n\r\n", 0, header_cache.MAX_BYTES) + 4
            head = end > 3 and header_cache.read_head(data[:end])
            missing = head.body_bytes - len(data) + end if head else -1
            if head and (missing == 0 or (missing > 0 and self._admit(head))):
                self._head, self._used = head, True
                self.moved += len(data)
                if self.timeout_keep_alive_task:
                    self._unset_keepalive_if_required()
                if missing > _BODY_READER_BYTES:
                    self._missing = missing
                    start = memoryview(data)[end:]
                    self._body_reader = BodyReader(
                        self.transport, start, head.body_bytes, self._on_body_progress
                    )
                elif missing:
                    self._part, self._missing = data[end:], missing
                else:
                    self._begin(head, data[end:])
                return
        super().data_received(data)

    def awaited(self) -> Awaited:
        if self._head is None:
            return super().awaited()
        return "caller" if self._missing else "server"

    def reserved_bytes(self) -> int:
        return self._reservation.size if self._reservation else super().reserved_bytes()

    def has_left(self) -> bool:
        return self._lost.is_set()

    def request(self, body: bytes = b"", routing: str = "") -> Request:
        """Return the current request, as a route takes it. `routing` is its default routing key."""
        assert self._head
        scope = self._head.scope
        if routing and not self._head.headers.get(ROUTING):
            others = [header for header in scope["headers"] if header[0] != ROUTING]
            scope = {**scope, "headers": [*others, (ROUTING, routing.encode())]}
        return Request(scope, self._receive, self._head.params, body)

    def answer_alone(self, routing: str = "") -> None:
        self.spawn(self.answer(routing))

    def refuse(self, error: BatchlineError, id: str) -> None:
        assert self._head
        reply = self._head.route.error(error)
        reply.headers[REQUEST_ID_HEADER] = id
        self.reply(reply)

    def reply(self, reply: Reply) -> None:
        """Write a whole reply to the socket, and get ready for the next request."""
        body = reply.body
        if self.transport.is_closing():
            return
        if isinstance(body, bytes) and len(body) <= _SMALL_BYTES:
            self.transport.write(self._reply_head(reply, b"content-length: %d" % len(body)) + body)
        else:
            assert not isinstance(body, AsyncGenerator)
            chunks: list[Any] = [body] if isinstance(body, bytes) else body
            size = reply.size()
            self.transport.writelines(
                [self._reply_head(reply, b"content-length: %d" % size), *chunks]
            )
            if self.flow.write_paused:
                self._reservation = Reservation(MEMORY)
                self._reservation.hold(size)
        self._end()

    def resume_writing(self) -> None:
        if self._head is None:
            self._release()
        super().resume_writing()

    def _is_free(self) -> bool:
        return self._head is None and super()._is_free()

    def _admit(self, head: RequestHead) -> bool:
        """Return whether the body may be read here, and reserve its memory if so.

        Otherwise the request goes through uvicorn, where the route accepts or refuses it.
        """
        if not head.may_read_body():
            return False
        if head.body_bytes > UNRESERVED_BYTES:
            reservation = Reservation(MEMORY)
            try:
                reservation.admit(head.body_bytes)
            except BatchlineError:
                return False
            self._reservation = reservation
        return True

    def _release(self) -> None:
        if self._reservation:
            self._reservation.release()
            self._reservation = None

    def _take_more(self, head: RequestHead, data: bytes) -> None:
        self.moved += len(data)
        if missing := self._missing:
            self._part += data[:missing]
            self._missing, data = max(missing - len(data), 0), data[missing:]
            if not self._missing:
                self._begin(head, self._part)
                self._part = b""
        if data:
            self._buffer_early(data)

    def _on_body_progress(self, missing: int) -> None:
        self.moved += self._missing - missing
        self._missing = missing
        if not missing:
            self.answer_alone()

    def _begin(self, head: RequestHead, body: bytes) -> None:
        """Answer a request whose body is complete, alone or coalesced with others."""
        self.body = body
        self._trace_id = sample(head.route, head.headers) if tracing.ON else None
        # A trace follows one request.
        if head.group_key is None or len(body) > _SMALL_BYTES or self._trace_id:
            self.answer_alone()
        else:
            coalescing.coalesce(head, self)

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        """Run `job` as a task that uvicorn waits for at shutdown."""
        task = self.loop.create_task(job)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def answer(self, routing: str = "") -> None:
        """Run the current request's route, and send its reply."""
        head, body, self.body = self._head, self.body, b""
        assert head
        if self._body_reader:
            body, self._body_reader = self._body_reader.take(), None
        reservation, self._reservation = self._reservation or Reservation(MEMORY), None
        try:
            with reservation:
                request = self.request(body, routing)
                request.trace_id = self._trace_id
                reply = await head.route.respond(request)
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
            await self._write(self._reply_head(reply, b"transfer-encoding: chunked"))
            async for chunk in chunks:
                if chunk:
                    await self._write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        await self._write(b"0\r\n\r\n")
        self._end()

    async def _write(self, data: bytes) -> None:
        await self.flow.drain()
        if not self.transport.is_closing():
            self.transport.write(data)

    def _reply_head(self, reply: Reply, length: bytes) -> bytes:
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
        self._head, self.body, self._trace_id = None, b"", None
        if self._closing:
            self.transport.close()
        elif self._early:
            self.loop.call_soon(self._read_early)
