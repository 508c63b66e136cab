"""Reads the rest of a large body from the socket straight into its final buffer."""

import asyncio
import io
from collections.abc import Callable


class BodyReader(asyncio.BufferedProtocol):
    """Replaces the transport's protocol until `size` bytes have arrived, and reads no further.

    An ordinary protocol is handed chunks, so it copies a body twice: into the chunks, and to join
    them. `on_progress` is called after each read, with the number of bytes still missing.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        start: memoryview,
        size: int,
        on_progress: Callable[[int], None],
    ) -> None:
        self._transport, self._usual = transport, transport.get_protocol()
        self._on_progress = on_progress
        # Unlike a bytearray, it becomes bytes without a copy.
        self._body = io.BytesIO(bytes(size))
        self._body.write(start)
        self._filled, self._size = len(start), size
        transport.set_protocol(self)

    def take(self) -> bytes:
        """Return the body.

        Call it in a later iteration of the event loop: the transport has then released the buffer,
        so nothing is copied.
        """
        return self._body.getvalue()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._body.getbuffer()[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._filled == self._size:
            self._transport.set_protocol(self._usual)
        self._on_progress(self._size - self._filled)

    def connection_lost(self, exc: Exception | None) -> None:
        self._usual.connection_lost(exc)

    def pause_writing(self) -> None:
        self._usual.pause_writing()

    def resume_writing(self) -> None:
        self._usual.resume_writing()
