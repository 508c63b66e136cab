"""Keeps the latest failed items of each model and error code, without their inputs.

A list for each code keeps a flood of one fault from pushing out the others.
`lua/lib/failure_log.lua` sets the bounds.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
import redis

from batchline.core.errors import BatchlineError, encodable
from batchline.store import keys
from batchline.store.results.stored_requests import CLOSED, decode_request
from batchline.store.scripts import Script

# As in `log_failure`, which would drop the rest.
_KEPT = 100
_INDEXES = 10
_TEXT = 500
_LOG = Script("failures")

Errors = Mapping[int, BatchlineError]


class _FailedRequest(msgspec.Struct):
    request: str
    version: str
    key: str

    @property
    def model(self) -> str:
        return self.version.partition("@")[0]

    @property
    def number(self) -> int:
        return int(self.version.partition("@")[2])


class Failure(_FailedRequest):
    """The items of one request that failed with one code. The message is the first item's."""

    code: str
    message: str
    path: str
    items: int
    indexes: list[int]
    # Set in Redis.
    at_ms: int = 0
    format: int = 1


class Stored(_FailedRequest):
    """A summary of a stored request: how many items it has, and which are pending or failed."""

    items: int
    pending: int
    failures: list[Failure]


class FailureBuffer:
    """Buffers one thread's failures until they are sent with its counts."""

    def __init__(self) -> None:
        self._noted: defaultdict[tuple[str, str], deque[Failure]] = defaultdict(
            partial(deque, maxlen=_KEPT)
        )

    def __bool__(self) -> bool:
        return bool(self._noted)

    def note(self, request: str, version: str, key: str, errors: Errors) -> None:
        for failure in _by_code(request, version, key, errors):
            self.add(failure)

    def add(self, failure: Failure) -> None:
        self._noted[failure.version, failure.code].append(failure)

    def take(self) -> list[Failure]:
        failures = [failure for noted in self._noted.values() for failure in noted]
        self._noted.clear()
        return failures


def add_failures(client: redis.Redis, failures: list[Failure]) -> None:
    _LOG.run(client, failures)


def decode_failure(entry: bytes) -> Failure:
    # Lua cuts a long message at a byte, which may be inside a character.
    return msgspec.json.decode(entry.decode(errors="replace"), type=Failure)


def failing(client: redis.Redis) -> list[tuple[str, str]]:
    """Return the model and the code of each list, starting with the one that failed last."""
    names: Any = client.zrevrange(f"{keys.PREFIX}failing", 0, -1)
    return [name.decode().partition(":")[::2] for name in names]


def read_failures(
    client: redis.Redis, wanted: Callable[[str, str], bool], limit: int, request: str = ""
) -> list[Failure]:
    """Return the newest failures whose model and code are `wanted`, or only one request's.

    `request` may be only the start of its id.
    """
    names = [f"{model}:{code}" for model, code in failing(client) if wanted(model, code)]
    pipeline = client.pipeline(transaction=False)
    for name in names if request else names[:limit]:
        pipeline.lrange(f"{keys.PREFIX}failures:{name}", 0, -1 if request else limit - 1)
    needle = request.encode()
    failures = (
        decode_failure(entry)
        for entries in pipeline.execute()
        for entry in entries
        if needle in entry
    )
    found = (failure for failure in failures if failure.request.startswith(request))
    newest = heapq.nlargest(limit, found, key=lambda failure: failure.at_ms)
    for failure in newest:
        # What a script closes has only a code.
        if closed := CLOSED.get(f"!{failure.code}".encode()):
            failure.message = failure.message or closed.message
    return newest


def read_stored(client: redis.Redis, request: str) -> Stored | None:
    """Summarise a stored request without checking its owner. Return None if there is none."""
    fields: Any = client.hgetall(keys.request(request))
    if not fields:
        return None
    _, results = decode_request(fields)
    whose = request, fields[b"version"].decode(), fields[b"owner"].decode()
    failures = list(_by_code(*whose, results.errors))
    return Stored(*whose, results.count, int(fields[b"open"]), failures)


def _by_code(request: str, version: str, key: str, errors: Errors) -> Iterator[Failure]:
    groups = defaultdict(list)
    for index, error in errors.items():
        groups[error.code].append(index)
    for code, indexes in groups.items():
        shown = sorted(indexes)[:_INDEXES]
        error = errors[shown[0]]
        message, path = _cut(error.message), _cut(error.path or "")
        yield Failure(request, version, key, code, message, path, len(indexes), shown)


def _cut(text: str) -> str:
    """Shorten a text, and make it encodable: half of a surrogate pair cannot be sent."""
    return encodable(text[:_TEXT])
