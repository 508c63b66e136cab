"""Answers a group of small requests by decoding, checking and encoding them as one.

Every request keeps its own id, and every item has its own result. If anything keeps the group from
being queued, such as one invalid item or the key's rate limit, each request is answered alone.
"""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Hashable, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from batchline.core.data.tensors import DTYPES
from batchline.core.errors import BatchlineError, Conflict, Overloaded, Unavailable
from batchline.core.releases.policies import Canary, Challenged
from batchline.core.request_ids import REQUEST_ID_HEADER, new_id
from batchline.core.versions import Version
from batchline.store.queue.submissions import entry_items
from inference.http.routes import Reply, Request
from inference.serving.auth import known_pair
from inference.serving.submit import Answer, Prepare, submit
from registry.auth.keys import bearer_token

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# The limits on results are meant for one request, so a group's stay far below them.
_RESULT_BYTES = 2**22


class Caller(Protocol):
    """A connection whose request is in a group. It must be replied to, or answered alone."""

    transport: asyncio.Transport
    body: bytes

    def request(self) -> Request: ...

    def has_left(self) -> bool: ...

    def reply(self, reply: Reply) -> None: ...

    def refuse(self, error: BatchlineError, id: str) -> None: ...

    def answer_alone(self, routing: str = "") -> None: ...

    async def answer(self) -> None: ...

    def spawn(self, job: Coroutine[Any, Any, None]) -> None: ...


class Piece(Protocol):
    """One request, read far enough to be joined. Those of one `form` differ only in their data."""

    @property
    def form(self) -> Hashable: ...

    @property
    def rows(self) -> int: ...


P = TypeVar("P", bound=Piece)


class Joiner(ABC, Generic[P]):
    """Joins the requests of one route. They have the same path, and the same `HEADERS`.

    `request` stands for them all, and has only those headers.
    """

    HEADERS: ClassVar[tuple[bytes, ...]] = (b"authorization", b"content-encoding")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.reference = ""

    @abstractmethod
    def ref(self) -> str | None:
        """Return the version's reference, or None if these headers rule joining out."""

    @abstractmethod
    def read(self, body: bytes) -> P | None:
        """Return a request as a piece, or None if it must be answered alone."""

    @abstractmethod
    async def replies(self, group: "Group", pieces: Sequence[P]) -> list[Reply]:
        """Submit the pieces through `group`, and return a reply for each.

        If it raises, each request is answered alone, unless the server itself is unavailable.
        """

    async def answer(self, callers: Sequence[Caller]) -> None:
        """Sort the requests by form, and answer those of each form together."""
        if (version := self.version()) is None:
            for caller in callers:
                caller.answer_alone()
            return
        canary = _canary_of(version)
        most_rows = _RESULT_BYTES // _result_bytes(version)
        kinds: dict[Hashable, list[tuple[Caller, P]]] = {}
        for caller in callers:
            if (piece := self.read(caller.body)) is None or piece.rows > most_rows:
                caller.answer_alone()
                continue
            kind = piece.form
            if canary and (key := caller.request().routing()):
                kind = kind, canary.takes(key.encode())
            kinds.setdefault(kind, []).append((caller, piece))
        groups = []
        for alike in kinds.values():
            # A group is answered as a whole, so it holds no more than one turn of one worker.
            size = max(min(entry_items(version, "live"), most_rows) // alike[0][1].rows, 1)
            groups += [alike[at : at + size] for at in range(0, len(alike), size)]
        if len(groups) == 1:
            await self._answer_alike(version, groups[0])
        else:
            await asyncio.gather(*[self._answer_alike(version, group) for group in groups])

    def version(self) -> Version | None:
        """Return the version, if it and the key are cached and its requests may be joined."""
        request = self.request
        try:
            request.token = bearer_token(request.header(b"authorization"))
            self.reference = self.ref() or ""
            pair = known_pair(request.token, self.reference) if self.reference else None
        except BatchlineError:
            return None
        # A slow item would hold up its whole group.
        if not pair or not pair[1].constant_cost or request.header(b"content-encoding"):
            return None
        version = pair[1]
        if canary := _canary_of(version):
            # A group is formed before it is assigned, so it must suit both.
            other = canary.version
            return version if other.constant_cost and other.signature == version.signature else None
        return version

    async def _answer_alike(self, version: Version, alike: list[tuple[Caller, P]]) -> None:
        callers, pieces = zip(*alike, strict=True)
        group = Group(self, version, callers)
        try:
            replies = await self.replies(group, pieces)
        except Exception as error:
            if not isinstance(error, BatchlineError):
                logger.exception("coalesced requests failed")
            for caller, id in zip(callers, group.ids, strict=True):
                # Its items may have run, and its key's rate may have been charged.
                if isinstance(error, Unavailable) and not isinstance(error, Overloaded):
                    caller.refuse(error, id)
                else:
                    caller.answer_alone(group.routing)
            return
        for caller, reply, id in zip(callers, replies, group.ids, strict=True):
            reply.headers[REQUEST_ID_HEADER] = id
            caller.reply(reply)


class Group:
    """The callers whose requests are submitted as one. `ids` are those of their requests.

    `routing` is a random routing key for callers who have none. It keeps them on their side of a
    canary if they are tried again alone, so that a refusal changes neither side's share.
    """

    def __init__(self, joiner: Joiner[Any], version: Version, callers: Sequence[Caller]) -> None:
        self._joiner = joiner
        self._version = version
        self.callers = callers
        self.ids = [new_id() for _ in callers]
        self.routing = self.ids[0] if _canary_of(version) else ""
        self._left = 0

    async def submit(self, prepare: Prepare) -> Answer:
        """Run the items that `prepare` gives for all the callers. It must refuse an invalid one."""
        joiner = self._joiner

        def checked(version: Version) -> Any:
            # The registry may have changed since the group was formed, and its canary with it.
            now = version if version is self._version else joiner.version()
            if now is None or _canary_of(now) != _canary_of(self._version):
                raise Conflict("these requests cannot be coalesced")
            return prepare(version)

        return await submit(
            joiner.request.token,
            joiner.reference,
            checked,
            disconnected=self._disconnected,
            routing=lambda: self.callers[0].request().routing() or self.routing,
            ids=self.ids,
        )

    async def _disconnected(self) -> list[int] | None:
        while True:
            left = [at for at, caller in enumerate(self.callers) if caller.has_left()]
            if len(left) > self._left:
                self._left = len(left)
                return left if len(left) < len(self.callers) else None
            await asyncio.sleep(_POLL_SECONDS)


def _result_bytes(version: Version) -> int:
    """Return about how large one item's results are. An axis of any length counts as one."""
    specs = version.signature.all_outputs
    return sum([DTYPES[s.datatype].itemsize * abs(math.prod(s.shape)) for s in specs]) or 1


def _canary_of(version: Version) -> Canary | None:
    return version.canary if isinstance(version, Challenged) else None
