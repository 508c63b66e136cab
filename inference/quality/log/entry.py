"""Defines what the log is told of a finished request, and which requests it samples."""

import zlib
from collections.abc import Sequence
from typing import Literal

import msgspec

from batchline.core.data.items import Block, Items

# Where an item came from: a waiting caller, a stored request, a pipeline, or a shadow's mirror.
Source = Literal["live", "stored", "step", "shadow"]
# The most that a file's rows take in memory, unless one request is larger.
FILE_BYTES = 32 * 2**20
# A /v2 request's id has no limit, and each of its rows repeats it. So only its start is kept.
LONGEST_ID = 256
# It stands for an error's message wherever one is shown.
WITHHELD = "not shown, since it may quote an input in `log.exclude`"


class LogEntry(msgspec.Struct, gc=False):
    """Holds one request's inputs and results, or those of several that were coalesced.

    Each item that has a result becomes a row. The indexes of all items are below `count`, and each
    request has an equal share of them.
    """

    request_ids: Sequence[str]
    count: int
    inputs: Sequence[Block]
    results: Items
    # When the request came, in seconds since 1970.
    time: float
    source: Source = "live"
    # The API key's id.
    key: str = ""
    # Empty if the protocol has none. An item's id is then its index in its request.
    item_ids: Sequence[str] = ()
    # The ids that callers of /v2 gave their requests.
    client_ids: Sequence[str | None] = ()
    # Only for a step: the outermost pipeline as `name@number`, and the step's path in it.
    pipeline: str | None = None
    step: str | None = None
    # The inputs to leave out. If there are any, so are errors' messages, which may quote them.
    excluded: Sequence[str] = ()
    percent: float = 100


def hash_of(id: str) -> int:
    """Return the 32 bits by which an id is searched for."""
    return zlib.crc32(id.encode(errors="replace"))


def is_sampled(request_id: str, percent: float) -> bool:
    """Return whether a request is logged. Its steps and its shadow's copies get the same answer."""
    return hash_of(request_id) < percent / 100 * 2**32
