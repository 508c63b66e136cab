"""One held connection that sends several commands in one write.

The hot path uses these in place of a client, whose pool and bookkeeping cost more than the
round trip. After any error the connection is dropped, and the next exchange makes a new one.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import hiredis
import redis
import redis.asyncio

from batchline.store.connection import TIMEOUT_SECONDS
from batchline.store.scripts import Command, Script


def _loading(scripts: Sequence[Script]) -> list[Command]:
    return [(b"SCRIPT", b"LOAD", script.source) for script in scripts]


class Line:
    def __init__(self, client: redis.Redis, scripts: Sequence[Script]) -> None:
        self._pool: Any = client.connection_pool
        self._scripts = scripts
        self._connection: Any = None

    def exchange(self, *commands: Command) -> list[Any]:
        try:
            if self._connection is None:
                self._connection = self._pool.get_connection()
                self.exchange(*_loading(self._scripts))
            connection = self._connection
            packed = b"".join(map(hiredis.pack_command, commands))
            connection.send_packed_command([packed], check_health=False)
            return [connection.read_response() for _ in commands]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()
            self._pool.release(connection)


class AsyncLine:
    """For one task at a time."""

    def __init__(self, client: redis.asyncio.Redis, scripts: Sequence[Script] = ()) -> None:
        self._pool: Any = client.connection_pool
        self._scripts = scripts
        self._connection: Any = None

    async def exchange(self, *commands: Command) -> list[Any]:
        try:
            if self._connection is None:
                self._connection = await self._pool.get_connection()
                await self.exchange(*_loading(self._scripts))
            connection = self._connection
            # One timer for the exchange, in place of redis-py's for each write and read.
            connection.socket_timeout = None
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await connection.send_packed_command(self._pack(commands), check_health=False)
                return [await connection.read_response() for _ in commands]
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.socket_timeout = TIMEOUT_SECONDS
            await connection.disconnect(nowait=True)
            await self._pool.release(connection)

    def _pack(self, commands: Sequence[Command]) -> list[bytes | memoryview]:
        """hiredis is quicker, but would copy a large tensor."""
        packed: list[bytes | memoryview] = []
        for command in commands:
            if memoryview in map(type, command):
                packed += self._connection.pack_command(*command)
            else:
                packed.append(hiredis.pack_command(command))
        return packed
