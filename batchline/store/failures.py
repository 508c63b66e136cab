"""The latest failed items of each model and error code. No input is kept.

A list for each code keeps a flood of one fault from pushing out the others. `log_failure` in
lua/shared.lua holds the bounds.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
import redis

from batchline.core.errors import BatchlineError
from batchline.store.keys import PREFIX
from batchline.store.scripts import Script

# As in `log_failure`, which would drop the rest.
_KEPT = 100
_INDEXES = 10
_TEXT = 500
_LOG = Script("failures")


class Failure(msgspec.Struct, gc=False):
    """Items of one request that ended in one code. The message is the first one's."""

    request: str
    version: str
    key: str
    code: str
    message: str
    path: str
    items: int
    indexes: list[int]
    # Set in Redis.
    at_ms: int = 0
    format: int = 1


class Failures:
    """Gathered in one thread, until they are sent with its counts."""

    def __init__(self) -> None:
        self._noted: defaultdict[tuple[str, str], deque[Failure]] = defaultdict(
            partial(deque, maxlen=_KEPT)
        )

    def __bool__(self) -> bool:
        return bool(self._noted)

    def note(
        self, request: str, version: str, key: str, errors: Mapping[int, BatchlineError]
    ) -> None:
        by_code = defaultdict(list)
        for index, error in errors.items():
            by_code[error.code].append(index)
        for code, indexes in by_code.items():
            shown = heapq.nsmallest(_INDEXES, indexes)
            error = errors[shown[0]]
            message, path = _cut(error.message), _cut(error.path or "")
            failure = Failure(request, version, key, code, message, path, len(indexes), shown)
            self._noted[version, code].append(failure)

    def take(self) -> list[Failure]:
        failures = [failure for noted in self._noted.values() for failure in noted]
        self._noted.clear()
        return failures


def add_failures(client: redis.Redis, failures: list[Failure]) -> None:
    _LOG.run(client, failures)


def read_failures(
    client: redis.Redis, wanted: Callable[[str, str], bool], limit: int, request: str = ""
) -> list[Failure]:
    """Newest first, from the lists whose model and code are `wanted`; or only one request's."""
    failing: Any = client.zrevrange(f"{PREFIX}failing", 0, -1)
    names = [name for name in map(bytes.decode, failing) if wanted(*name.split(":"))]
    pipeline = client.pipeline(transaction=False)
    for name in names if request else names[:limit]:
        pipeline.lrange(f"{PREFIX}failures:{name}", 0, -1 if request else limit - 1)
    needle = request.encode()
    # Lua cuts a long message at a byte, which may be inside a character.
    failures = (
        msgspec.json.decode(entry.decode(errors="replace"), type=Failure)
        for entries in pipeline.execute()
        for entry in entries
        if needle in entry
    )
    found = (failure for failure in failures if request in ("", failure.request))
    return heapq.nlargest(limit, found, key=lambda failure: failure.at_ms)


def _cut(text: str) -> str:
    """Half of a surrogate pair cannot be sent."""
    return text[:_TEXT].encode(errors="replace").decode()
