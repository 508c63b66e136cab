"""Reading the rest of a large body from the socket straight into its place."""

import asyncio
import io
from collections.abc import Callable


class BodyReader(asyncio.BufferedProtocol):
    """Stands in for the transport's protocol until `size` bytes are there, and reads no more.

    A protocol that is handed chunks would copy them twice: as they are made, and as it joins them.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        start: memoryview,
        size: int,
        heard: Callable[[int], None],
    ) -> None:
        self._transport, self._usual, self._heard = transport, transport.get_protocol(), heard
        # Unlike a bytearray, it becomes bytes without a copy.
        self._body = io.BytesIO(bytes(size))
        self._body.write(start)
        self._filled, self._size = len(start), size
        transport.set_protocol(self)

    def take(self) -> bytes:
        """Called in a later turn of the loop, when the transport has let go, it copies nothing."""
        return self._body.getvalue()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._body.getbuffer()[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._filled == self._size:
            self._transport.set_protocol(self._usual)
        self._heard(self._size - self._filled)

    def connection_lost(self, exc: Exception | None) -> None:
        self._usual.connection_lost(exc)

    def pause_writing(self) -> None:
        self._usual.pause_writing()

    def resume_writing(self) -> None:
        self._usual.resume_writing()
