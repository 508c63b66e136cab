"""One held connection that sends several commands in one write.

The hot path uses these in place of a client, whose pool and bookkeeping cost more than the
round trip. After any error the connection is dropped, and the next exchange makes a new one.
"""

from collections.abc import Sequence
from typing import Any

import redis
import redis.asyncio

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
            connection.send_packed_command(connection.pack_commands(commands), check_health=False)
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
            packed = connection.pack_commands(commands)
            await connection.send_packed_command(packed, check_health=False)
            return [await connection.read_response() for _ in commands]
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.disconnect(nowait=True)
            await self._pool.release(connection)
