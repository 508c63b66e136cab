"""The Lua scripts, and the ways to call them."""

import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import msgspec
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

Command = tuple[Any, ...]


class Script:
    def __init__(self, name: str, adds_work: bool = False) -> None:
        # A Redis at its memory limit must still be able to drain.
        shebang = "#!lua" if adds_work else "#!lua flags=allow-oom"
        parts = [(files(__package__) / f"lua/{n}.lua").read_text() for n in ("shared", name)]
        self.source = "\n".join([shebang, *parts])
        self._digest = (
            hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest().encode()
        )

    def command(self, args: object, values: Sequence[bytes] = ()) -> Command:
        """For a connection that has loaded the script. Lua reads a null in `args` as true."""
        return (b"EVALSHA", self._digest, b"0", msgspec.json.encode(args), *values)

    def run(self, client: redis.Redis, args: object) -> Any:
        try:
            return client.execute_command(*self.command(args))  # type: ignore[no-untyped-call]
        except NoScriptError:
            return client.eval(self.source, 0, msgspec.json.encode(args))

    async def run_async(self, client: redis.asyncio.Redis, args: object) -> Any:
        try:
            return await client.execute_command(*self.command(args))  # type: ignore[no-untyped-call]
        except NoScriptError:
            return await client.eval(self.source, 0, msgspec.json.encode(args))


ABANDON = Script("abandon")
CLAIM = Script("claim")
CONSUMER = Script("consumer")
COUNT = Script("count")
EPOCH = Script("epoch")
ENQUEUE = Script("enqueue", adds_work=True)
PRESENCE = Script("presence")
REPOOL = Script("repool")
REQUEST = Script("request")
SETTLE = Script("settle")
SURVEY = Script("survey")
SWEEP = Script("sweep")
