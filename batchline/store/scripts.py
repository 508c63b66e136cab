"""Loads the Lua scripts in `lua/`, and calls them.

Redis has no `require`, so a script names each file that it needs in a line of its own:

    --#include lib/wake.lua

The line is replaced by that file, unless the script has it already. `lib/prelude.lua` comes first
in every script. Redis runs all of a script's definitions on each call, so the libraries are small
and a script includes only those that it uses. A line number in an error from Redis counts in
`Script.source`.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

Command = tuple[Any, ...]

_INCLUDE = "--#include "


def _lines(path: str, included: set[str]) -> Iterator[str]:
    """Yield the lines of a file in `lua/` with its includes expanded, unless it is `included`."""
    if path in included:
        return
    included.add(path)
    for line in (files(__package__) / "lua" / path).read_text().splitlines():
        if line.startswith(_INCLUDE):
            yield from _lines(line.removeprefix(_INCLUDE), included)
        else:
            yield line


# Before Python 3.12, `cached_property` holds one lock for all instances. A worker's child that is
# forked while a thread of its parent holds that lock would wait for it forever.
@cache
def _read(name: str, shebang: str) -> tuple[str, bytes]:
    """Return a script's whole text, and the digest by which Redis knows it."""
    included: set[str] = set()
    prelude = _lines("lib/prelude.lua", included)
    source = "\n".join([shebang, *prelude, *_lines(f"{name}.lua", included)])
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode()


class Script:
    """The script `lua/<name>.lua`, which Redis runs atomically.

    A Redis at its memory limit refuses a script that `adds_work`, and runs the others, so that its
    queues still drain. A Redis with a full disk runs only a script that `only_reads`.
    """

    def __init__(self, name: str, *, adds_work: bool = False, only_reads: bool = False) -> None:
        flags = "no-writes" if only_reads else "allow-oom"
        self._shebang = "#!lua" if adds_work else f"#!lua flags={flags}"
        self._name = name

    @property
    def source(self) -> str:
        """Return the text that is sent to Redis."""
        return _read(self._name, self._shebang)[0]

    def command(self, args: object, values: Sequence[bytes] = ()) -> Command:
        """Return the EVALSHA command, for a connection that has loaded the script.

        `args` travels as JSON, and `values` as they are. Lua reads a JSON null as true, so pass
        False for what is absent.
        """
        _, digest = _read(self._name, self._shebang)
        return (b"EVALSHA", digest, b"0", msgspec.json.encode(args), *values)

    def run(self, client: redis.Redis, args: object) -> Any:
        """Run the script and return its reply. Send its source if Redis does not have it."""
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
RATE = Script("rate")
REPOOL = Script("repool")
REQUEST = Script("request")
RESULT_PIECE = Script("result_piece", adds_work=True)
SETTLE = Script("settle")
SETTLE_STORED = Script("settle_stored")
STORE_RESULTS = Script("results")
SURVEY = Script("survey", only_reads=True)
SWEEP = Script("sweep")
TAKE_FOR_LOG = Script("take_for_log")
