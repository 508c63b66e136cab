"""Submits a request that generates text, and reads its pieces while it runs."""

import asyncio
import hashlib
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from django.conf import settings
from msgspec.structs import replace

from batchline.codecs.generation import EVENT_STREAM, check_generates, pieces_of
from batchline.core.data.generation import STREAM_PARAMETER, Piece
from batchline.core.data.transcription import transcribes
from batchline.core.errors import BadRequest, BatchlineError, NotFound, TooLarge, Unavailable
from batchline.core.names import parse_ref
from batchline.core.releases.policies import Challenged
from batchline.core.request_ids import request_id
from batchline.core.versions import Version
from batchline.store.results.token_streams import PAGE, RESUME_MS, Streamed
from inference.experiments.traffic_split import TrafficSplit
from inference.http.routes import Reply, Request
from inference.pools.router import has_moved
from inference.serving.auth import current_version
from inference.serving.context import serving_context
from inference.serving.submit import Answer, CheckedRequest, Prepare, submit
from registry.api.errors import as_batchline_error

MAX_STREAMED_ITEMS = 128

# Readers of server-sent events skip a comment, as those of JSON Lines skip a space.
_COMMENT = b": keep-alive\n\n"
_CHUNKS_AHEAD = 16
_EVENT_ID = re.compile(r"([0-9]{1,9})-([0-9a-f]{32})-([1-9][0-9]{0,8})")


class Stream:
    """A request whose text is read piece by piece, from the Redis stream that its worker writes.

    The request itself goes through `submit`, as any other. `answer` is set after the last piece.
    """

    answer: Answer

    def __init__(
        self, request: Request, version: Version, prepare: Prepare, id: str, position: int
    ) -> None:
        self._split = None
        if isinstance(version, Challenged):
            self._split = TrafficSplit(version, request.routing, streamed=True)
            version = self._split.version
        if not (version.inspection.rolling and transcribes(version.signature)):
            check_generates(version)
        self.id = id
        self.version = version
        self._request = request
        self._prepare = prepare
        self._position = position
        self._last: Streamed | None = None
        self._name = ""
        self._context = serving_context()
        self._reader = self._context.link_of(version.config.pool).streams

    @classmethod
    async def open(
        cls, request: Request, ref: str, prepare: Prepare, last_event_id: str = ""
    ) -> "Stream":
        """Return a stream for the version that `ref` names. Nothing is queued until it is read.

        With `last_event_id`, it resumes after that event, on the version that began it.
        """
        id, position = request_id(), 0
        if last_event_id:
            if not (match := _EVENT_ID.fullmatch(last_event_id)):
                raise BadRequest("not the id of an event of this route", "Last-Event-ID")
            ref, id, position = f"{parse_ref(ref).model}@{match[1]}", match[2], int(match[3])
        return cls(request, await current_version(request.token, ref), prepare, id, position)

    @property
    def event_id(self) -> str:
        """Return the id of the latest piece, with which a client can resume the stream."""
        return f"{self.version.number}-{self.id}-{self._position}"

    async def pieces(self, resumable: bool = False) -> AsyncGenerator[tuple[int, Piece], None]:
        """Submit the request, and yield each piece with its item's index.

        Closing the generator before its end cancels the request.
        """
        request = self._request
        body = await request.body()
        # Only the same key, with the same body for the same version, can name the same stream.
        owner = f"{request.token} {self.version.uid} {self.id} ".encode()
        self._name = hashlib.sha256(owner + body).hexdigest()[:40]
        if self._position:
            await self._read()
        with self._reader.watching(self._name) as added:
            running = asyncio.create_task(self._submit(len(body)))
            running.add_done_callback(lambda _: added.set())
            try:
                more = bool(self._position)
                while True:
                    if not more:
                        await added.wait()
                    added.clear()
                    ended = running.done()
                    if ended:
                        self.answer = running.result()
                    page = await self._read()
                    for self._last in page:
                        self._position += 1
                        yield self._last.index, self._last.piece
                    more = bool(page) and (ended or len(page) >= PAGE - 1)
                    if ended and not more:
                        break
            finally:
                running.cancel()
                self._reader.release(self._name, resumable)
        if not self._position:
            # The version runs ordinary batches, so its text comes all at once.
            for index, row in enumerate(self.answer.results.rows()):
                for piece in pieces_of(row) if isinstance(row, dict) else ():
                    yield index, piece

    async def reply(
        self,
        chunks: AsyncGenerator[bytes, None],
        content_type: str,
        error_chunk: Callable[[BatchlineError], bytes],
    ) -> Reply:
        """Return a reply that streams `chunks`, with keep-alives in long pauses.

        It waits for the first chunk or keep-alive, so that an early failure gets its own HTTP
        status. A later failure ends the body with `error_chunk`.
        """
        chunks = kept_alive(chunks, _COMMENT if content_type == EVENT_STREAM else b" ")
        first = await anext(chunks, b"")

        async def body() -> AsyncGenerator[bytes, None]:
            async with aclosing(chunks):
                yield first
                try:
                    async for chunk in chunks:
                        yield chunk
                except Exception as error:
                    yield error_chunk(as_batchline_error(error))

        # nginx holds a reply back unless told not to.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return Reply(body(), 200, content_type, headers | {"Batchline-Version": str(self.version)})

    async def _submit(self, size: int) -> Answer:
        """Run the request. If its version moves to another Redis before its first piece, follow."""
        while True:
            try:
                return await submit(
                    self._request.token,
                    str(self.version),
                    self._call,
                    disconnected=self._request.disconnected,
                    size=size,
                    split=self._split,
                )
            except Unavailable as error:
                if not has_moved(error) or self._position:
                    raise

    def _call(self, version: Version) -> CheckedRequest:
        self._reader = self._context.link_of(version.config.pool).streams
        call = self._prepare(version)
        if (count := call.items.count) > MAX_STREAMED_ITEMS:
            raise TooLarge(f"the request has {count} items; a stream holds {MAX_STREAMED_ITEMS}")
        if version.inspection.rolling:
            named = {STREAM_PARAMETER: self._name}
            blocks = call.items.blocks
            call.items.blocks = [replace(b, parameters=b.parameters | named) for b in blocks]
        return call

    async def _read(self) -> list[Streamed]:
        """Return the pieces after the last one, which is read again to check it is the same."""
        if not self._position:
            return await self._reader.read(self._name, 0)
        page = await self._reader.read(self._name, self._position - 1)
        if not page or self._last not in (None, page[0]):
            raise NotFound(
                "this key has no such stream for this body; "
                f"a stream is kept for {RESUME_MS // 1000} s after its request ends"
            )
        self._last = page[0]
        return page[1:]


async def kept_alive(
    chunks: AsyncGenerator[bytes, None], filler: bytes
) -> AsyncGenerator[bytes, None]:
    """Yield the chunks, and `filler` in each long pause, since balancers cut silent connections."""
    loop, pause = asyncio.get_running_loop(), settings.BATCHLINE_SILENCE_SECONDS / 4
    ready: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(_CHUNKS_AHEAD)

    async def pump() -> None:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    await ready.put(chunk)
        except Exception as error:
            await ready.put(error)
        else:
            await ready.put(None)

    timer: asyncio.TimerHandle

    def fill() -> None:
        nonlocal timer
        if (left := last + pause - loop.time()) < pause / 10:
            left = pause
            if ready.empty():
                ready.put_nowait(filler)
        timer = loop.call_later(left, fill)

    last = loop.time()
    timer = loop.call_later(pause, fill)
    pumping = asyncio.create_task(pump())
    try:
        while (chunk := await ready.get()) is not None:
            if isinstance(chunk, Exception):
                raise chunk
            last = loop.time()
            yield chunk
    finally:
        timer.cancel()
        pumping.cancel()
