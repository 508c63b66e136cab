"""Sends several Redis commands in one write, on a connection that stays open.

The hot path uses these connections in place of a client, whose pool and bookkeeping cost more than
the round trip. redis-py opens the connection, with its TLS and Sentinel, and this module reads it.
After any error the connection is dropped, and the next exchange makes a new one. The same happens
if Redis has closed an idle connection, as it does under its `timeout` setting.
"""

import asyncio
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.connection import DefaultParser

from batchline.store.connection import TIMEOUT_SECONDS
from batchline.store.scripts import Command, Script

_CLOSED = "Redis closed the connection"
# The shortest `timeout` that Redis can be given.
_IDLE_SECONDS = 1


def _loading(scripts: Sequence[Script]) -> list[Command]:
    return [(b"SCRIPT", b"LOAD", script.source) for script in scripts]


def _new_reader() -> hiredis.Reader:
    return hiredis.Reader(redis.InvalidResponse, DefaultParser.parse_error)


def _read(reader: hiredis.Reader, replies: list[Any]) -> None:
    """Add the replies that have come whole, and raise one that is an error."""
    while (reply := reader.gets()) is not False:
        if isinstance(reply, Exception):
            raise reply
        replies.append(reply)


class PipelinedConnection:
    """A blocking pipelined connection for one thread. It loads `scripts` each time it connects."""

    def __init__(self, client: redis.Redis, scripts: Sequence[Script]) -> None:
        self._pool: Any = client.connection_pool
        self._scripts = scripts
        self._connection: Any = None
        self._buffer: Any = bytearray(2**18)
        self._used_at = 0.0

    def exchange(self, *commands: Command) -> list[Any]:
        """Send the commands and return their replies. Raise the first reply that is an error."""
        last, self._used_at = self._used_at, time.monotonic()
        if self._used_at - last > _IDLE_SECONDS and self._connection is not None:
            with suppress(redis.ConnectionError, ConnectionError, ssl.SSLError):
                self.exchange((b"PING",))
        replies: list[Any] = []
        sent = commands
        try:
            if self._connection is None:
                self._connection, self._reader = self._pool.get_connection(), _new_reader()
                sent = (*_loading(self._scripts), *commands)
            self._connection._sock.sendall(b"".join(map(hiredis.pack_command, sent)))
            while len(replies) < len(sent):
                if not (size := self._connection._sock.recv_into(self._buffer)):
                    raise redis.ConnectionError(_CLOSED)
                self._reader.feed(self._buffer, 0, size)
                _read(self._reader, replies)
        except BaseException:
            self.close()
            raise
        self._used_at = time.monotonic()
        return replies[-len(commands) :]

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()
            self._pool.release(connection)


class _Replies(asyncio.Protocol):
    """Reads a connection that redis-py has opened, with no task or timer for each reply."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._usual = transport.get_protocol()
        self._loop = asyncio.get_running_loop()
        self._reader = _new_reader()
        self._replies: list[Any] = []
        self._expected = 0
        self._asked_at = 0.0
        self._answered: asyncio.Future[list[Any]] = self._loop.create_future()
        self._answered.cancel()
        self._timer = self._loop.call_later(TIMEOUT_SECONDS, self._check_time)
        transport.set_protocol(self)

    def ask(self, packed: list[bytes | memoryview], count: int) -> asyncio.Future[list[Any]]:
        self.transport.writelines(packed)
        self._replies, self._expected, self._asked_at = [], count, time.monotonic()
        self._answered = self._loop.create_future()
        return self._answered

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            _read(self._reader, self._replies)
        except redis.RedisError as error:
            self._fail(error)
        if len(self._replies) == self._expected and not self._answered.done():
            self._answered.set_result(self._replies)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._fail(redis.ConnectionError(_CLOSED))
        self._usual.connection_lost(None)

    def _check_time(self) -> None:
        left = self._asked_at + TIMEOUT_SECONDS - time.monotonic()
        if left <= 0:
            self._fail(redis.TimeoutError("Redis does not answer"))
        self._timer = self._loop.call_later(left if left > 0 else TIMEOUT_SECONDS, self._check_time)

    def _fail(self, error: Exception) -> None:
        if not self._answered.done():
            self._answered.set_exception(error)


class AsyncPipelinedConnection:
    """A pipelined connection for one task at a time. It loads `scripts` each time it connects."""

    def __init__(self, client: redis.asyncio.Redis, scripts: Sequence[Script] = ()) -> None:
        self._pool: Any = client.connection_pool
        self._scripts = scripts
        self._connection: Any = None
        self._replies: _Replies | None = None

    async def exchange(self, *commands: Command) -> list[Any]:
        """Send the commands and return their replies. Raise the first reply that is an error."""
        try:
            if self._replies is None or self._replies.transport.is_closing():
                await self.close()
                self._connection = await self._pool.get_connection()
                self._replies = _Replies(self._connection._writer.transport)
                if self._scripts:
                    await self.exchange(*_loading(self._scripts))
            return await self._replies.ask(self._pack(commands), len(commands))
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        if self._replies:
            self._replies.transport.abort()
        connection, self._connection, self._replies = self._connection, None, None
        if connection is not None:
            await connection.disconnect(nowait=True)
            await self._pool.release(connection)

    def _pack(self, commands: Sequence[Command]) -> list[bytes | memoryview]:
        """Encode commands with hiredis, except those with a large tensor, which it would copy."""
        packed: list[bytes | memoryview] = []
        for command in commands:
            if memoryview in map(type, command):
                packed += self._connection.pack_command(*command)
            else:
                packed.append(hiredis.pack_command(command))
        return packed
