"""The Lua scripts, and the ways to call them."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files
from typing import Any

import msgspec
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

Command = tuple[Any, ...]


_SHARED = (files(__package__) / "lua/shared.lua").read_text()
_FUNCTION = re.compile(r"^local function (\w+)(?:.* end$|(?s:.*?)^end$)", re.MULTILINE)


def _with_shared(body: str) -> str:
    """Lua makes a script's functions anew at every call, so those it does not use are left out."""
    end = len(_SHARED)
    for function in reversed(list(_FUNCTION.finditer(_SHARED))):
        body = _SHARED[function.end() : end] + body
        if re.search(rf"(?<![.'\w]){function[1]}\b", re.sub("--.*", "", body)):
            body = function[0] + body
        end = function.start()
    return _SHARED[:end] + body


class Script:
    """The named files of `lua/`, one after another."""

    def __init__(self, *names: str, adds_work: bool = False, only_reads: bool = False) -> None:
        # A Redis at its memory limit must still drain, and one with a full disk must still report.
        flags = "no-writes" if only_reads else "allow-oom"
        self._shebang = "#!lua" if adds_work else f"#!lua flags={flags}"
        self._names = names

    @cached_property
    def source(self) -> str:
        parts = [(files(__package__) / f"lua/{name}.lua").read_text() for name in self._names]
        return "\n".join([self._shebang, _with_shared("\n".join(parts))])

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest().encode()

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
RESULT_PIECE = Script("result_piece", adds_work=True)
SETTLE = Script("settle")
SETTLE_STORED = Script("results", "settle")
STORE_RESULTS = Script("results")
SURVEY = Script("survey", only_reads=True)
SWEEP = Script("sweep")
