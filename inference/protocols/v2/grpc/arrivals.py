"""Reading request messages within a bound on memory and on time.

gRPC tells a message's size only once it holds all of it, and its Python API has no quota of memory.
So the process's own size stands in for that of the messages that are still arriving.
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
_LOOK_SECONDS = 0.02
# A small message is there by then, even on a busy loop.
_SLOW_LOOKS = 2
_LOOKS_A_BASE = 250
# So that some large calls end, however many come.
_SPARED = 2
# gRPC's threads read on while the loop is busy, so with little room only this many reads are new.
_TURNS = 3
_NO_ROOM = f"other calls fill the server's memory for bodies ({SETTING})"
_TOO_SLOW = f"the message did not arrive within {MESSAGE_SECONDS} s (BATCHLINE_SILENCE_SECONDS)"
# glibc keeps what was freed, which would pass for messages.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
_TRIMMED_BYTES = 2**23


@dataclass(slots=True)
class _Read:
    # The number of the look before it began.
    began: int
    # A stream may rest between messages, which looks the same as a message on its way.
    may_rest: bool
    has_turn: bool


class _Arrivals:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._base = self._process.memory_info().rss
        # The oldest first.
        self._reads: dict[Any, _Read] = {}
        self._turns = asyncio.Semaphore(_TURNS)
        self._looks = 0
        self._looking: asyncio.Task[None] | None = None

    async def read(self, context: Any, may_rest: bool = False) -> bytes | None:
        """The call's next message. None if there is no more, or if the call was ended here."""
        has_turn = MEMORY.held > MEMORY.total // 4 and await self._turns.acquire()
        self._reads[context] = read = _Read(self._looks, may_rest, has_turn)
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(self._look())
        try:
            data = await context.read()
        finally:
            self._end_turn(read)
            wanted = self._reads.pop(context, None)
        if has_turn and isinstance(data, bytes) and len(data) > _TRIMMED_BYTES:
            _trim(0)
        return data if wanted and isinstance(data, bytes) else None

    def _end_turn(self, read: _Read) -> None:
        if read.has_turn:
            read.has_turn = False
            self._turns.release()

    async def _look(self) -> None:
        async with asyncio.TaskGroup() as endings:
            while self._reads:
                await asyncio.sleep(_LOOK_SECONDS)
                self._looks += 1
                if len(self._reads) <= _SPARED and self._looks % _LOOKS_A_BASE == 0:
                    self._rebase()
                slow = {
                    c: r for c, r in self._reads.items() if r.began + _SLOW_LOOKS <= self._looks
                }
                for read in slow.values():
                    self._end_turn(read)
                for context, text in self._unwanted(slow).items():
                    del self._reads[context]
                    endings.create_task(_end(context, text))

    def _unwanted(self, slow: dict[Any, _Read]) -> dict[Any, str]:
        unary = [context for context, read in slow.items() if not read.may_rest]
        streams = [context for context, read in slow.items() if read.may_rest]
        overdue = self._looks - MESSAGE_SECONDS / _LOOK_SECONDS
        unwanted = {context: _TOO_SLOW for context in unary if slow[context].began < overdue}
        # Resting streams must outlast other calls' large bodies, which the budget accounts for.
        for contexts, explained in ((unary, 0), (streams, MEMORY.held)):
            if contexts[_SPARED:] and self._has_grown(explained + MEMORY.total // 2):
                unwanted |= dict.fromkeys(contexts[_SPARED:], _NO_ROOM)
        return unwanted

    def _rebase(self) -> None:
        """Leave out what the process has grown by for good, such as a library that it loaded."""
        if self._has_grown(MEMORY.held + MEMORY.total // 4):
            self._base = self._process.memory_info().rss - MEMORY.held
        self._base = min(self._base, self._process.memory_info().rss)

    def _has_grown(self, size: int) -> bool:
        if self._process.memory_info().rss <= self._base + size:
            return False
        _trim(0)
        return self._process.memory_info().rss > self._base + size


async def _end(context: Any, text: str) -> None:
    """Its read then returns. To cancel the read would leak a message that had just come."""
    with suppress(grpc.aio.BaseError):
        await context.abort(grpc.StatusCode.UNAVAILABLE, text)


arrivals = cache(_Arrivals)
