"""Carries messages between a worker and a model's process, as MessagePack over a socket."""

import socket
import struct
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

_LENGTH = struct.Struct("<Q")
_MAX_BYTES = 2**34
_BUFFER_BYTES = 2**22


class Channel:
    """One end of the socket, for one thread at a time. It receives messages of the type `kinds`.

    If the socket has a timeout, `stalled` is called each time that it passes, and may raise. Once
    the other end has closed, both methods raise ConnectionError.
    """

    def __init__(
        self, end: socket.socket, kinds: Any, stalled: Callable[[], None] = lambda: None
    ) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._socket = end
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._encoder = msgspec.msgpack.Encoder()
        self._stalled = stalled

    def send(self, message: msgspec.Struct) -> None:
        frame = bytearray()
        self._encoder.encode_into(message, frame, _LENGTH.size)
        _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
        self._transfer(self._socket.send, memoryview(frame))

    def receive(self) -> Any:
        """Wait for the next message. Its tensors are views of a buffer that is not reused."""
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if size > _MAX_BYTES:
            raise ConnectionError(f"a message of {size} bytes was announced")
        return self._decode(self._read(size))

    def _read(self, size: int) -> memoryview:
        buffer = np.empty(size, np.uint8).data
        self._transfer(self._socket.recv_into, buffer)
        return buffer

    def _transfer(self, move: Callable[[memoryview], int], left: memoryview) -> None:
        while left:
            try:
                moved = move(left)
            except TimeoutError:
                self._stalled()
                continue
            if not moved:
                raise ConnectionError("the other process has ended")
            left = left[moved:]
