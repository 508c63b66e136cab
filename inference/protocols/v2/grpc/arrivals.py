"""Reads gRPC request messages within limits on memory and time.

gRPC tells a message's size only once it holds all of it, and its Python API has no memory quota. So
the growth of the process stands in for the size of the messages that are still arriving.
"""

import asyncio
import ctypes
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import grpc
import psutil
from django.conf import settings

from batchline.core.system.reservations import SETTING
from inference.http.routes import MEMORY

MESSAGE_SECONDS = 5 * settings.BATCHLINE_SILENCE_SECONDS
_CHECK_SECONDS = 0.02
# A small message is there by then, even on a busy loop.
_SLOW_CHECKS = 2
_CHECKS_PER_REBASE = 250
# The oldest reads are never aborted for memory, so that some large calls finish.
_SPARED = 2
# gRPC's threads read on while the loop is busy, so when memory is short only this many
# reads may start at once.
_SLOTS = 3
_NO_MEMORY = f"other calls fill the server's memory for bodies ({SETTING})"
_TOO_SLOW = f"the message did not arrive within {MESSAGE_SECONDS} s (BATCHLINE_SILENCE_SECONDS)"
# glibc keeps what was freed, which would pass for messages.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
_TRIMMED_BYTES = 2**23


@dataclass(slots=True)
class _Read:
    """A wait for one message."""

    # How many checks had run when it began.
    began: int
    # A stream may rest between messages, which looks the same as a message on its way.
    may_rest: bool
    has_slot: bool


class _Arrivals:
    """Tracks the reads in progress, and aborts calls that are too slow or fill the memory."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._base = self._process.memory_info().rss
        # The oldest first.
        self._reads: dict[Any, _Read] = {}
        self._slots = asyncio.Semaphore(_SLOTS)
        self._checks = 0
        self._checking: asyncio.Task[None] | None = None

    async def read(self, context: Any, may_rest: bool = False) -> bytes | None:
        """Return the call's next message, or None if there is none or the call was aborted here."""
        has_slot = MEMORY.held > MEMORY.total // 4 and await self._slots.acquire()
        self._reads[context] = read = _Read(self._checks, may_rest, has_slot)
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
        try:
            data = await context.read()
        finally:
            self._release_slot(read)
            wanted = self._reads.pop(context, None)
        if has_slot and isinstance(data, bytes) and len(data) > _TRIMMED_BYTES:
            _trim(0)
        return data if wanted and isinstance(data, bytes) else None

    def _release_slot(self, read: _Read) -> None:
        if read.has_slot:
            read.has_slot = False
            self._slots.release()

    async def _check(self) -> None:
        async with asyncio.TaskGroup() as endings:
            while self._reads:
                await asyncio.sleep(_CHECK_SECONDS)
                self._checks += 1
                if len(self._reads) <= _SPARED and self._checks % _CHECKS_PER_REBASE == 0:
                    self._rebase()
                slow = {
                    c: r for c, r in self._reads.items() if r.began + _SLOW_CHECKS <= self._checks
                }
                for read in slow.values():
                    self._release_slot(read)
                for context, text in self._unwanted(slow).items():
                    del self._reads[context]
                    endings.create_task(_end(context, text))

    def _unwanted(self, slow: dict[Any, _Read]) -> dict[Any, str]:
        """Return the calls to abort, each with the reason to give its caller."""
        unary = [context for context, read in slow.items() if not read.may_rest]
        streams = [context for context, read in slow.items() if read.may_rest]
        overdue = self._checks - MESSAGE_SECONDS / _CHECK_SECONDS
        unwanted = {context: _TOO_SLOW for context in unary if slow[context].began < overdue}
        # Resting streams must outlast other calls' large bodies, which the budget accounts for.
        for contexts, explained in ((unary, 0), (streams, MEMORY.held)):
            if contexts[_SPARED:] and self._has_grown(explained + MEMORY.total // 2):
                unwanted |= dict.fromkeys(contexts[_SPARED:], _NO_MEMORY)
        return unwanted

    def _rebase(self) -> None:
        """Update the baseline, so that lasting growth such as a new library is not counted."""
        if self._has_grown(MEMORY.held + MEMORY.total // 4):
            self._base = self._process.memory_info().rss - MEMORY.held
        self._base = min(self._base, self._process.memory_info().rss)

    def _has_grown(self, size: int) -> bool:
        if self._process.memory_info().rss <= self._base + size:
            return False
        _trim(0)
        return self._process.memory_info().rss > self._base + size


async def _end(context: Any, text: str) -> None:
    """Abort a call, which makes its read return.

    Cancelling the read instead would leak a message that had just arrived.
    """
    with suppress(grpc.aio.BaseError):
        await context.abort(grpc.StatusCode.UNAVAILABLE, text)


arrivals = cache(_Arrivals)
