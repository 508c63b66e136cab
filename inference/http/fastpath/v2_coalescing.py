"""Checks and queues small /v2 requests of the same form as one request.

Every item still runs and has its own result. If anything keeps the group from being queued, such as
one invalid item or the key's rate limit, each request is answered alone and gets its own reply.
"""

import asyncio
import logging
from collections.abc import Sequence

from batchline.codecs.oip import common, rest
from batchline.codecs.tensors import binding
from batchline.core.data.items import Items, single
from batchline.core.errors import BatchlineError, Conflict
from batchline.core.releases.policies import Challenged
from batchline.core.versions import Version
from batchline.store.queue.submissions import entry_items
from inference.http.routes import LIMITS, CoalescedRequest, Coalescing, Reply, Request
from inference.protocols.exchange import ref_of, string_error
from inference.protocols.v2 import bodies
from inference.protocols.v2.infer import ask
from inference.serving.auth import known_pair
from inference.serving.submit import Answer
from registry.api.errors import as_batchline_error
from registry.auth.keys import bearer_token

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05

Alike = list[tuple[CoalescedRequest, rest.RequestData]]


async def _answer(request: Request, callers: Sequence[CoalescedRequest]) -> None:
    """Group the requests by form, and answer each group. A request that fits none goes alone."""
    kinds: dict[bytes, Alike] = {}
    version = _coalescible_version(request)
    json_length = bodies.json_length(request) if version else None
    for caller in callers:
        if piece := version and rest.read_piece(caller.body, json_length):
            kinds.setdefault(piece.form, []).append((caller, piece))
        else:
            caller.answer_alone()
    groups = []
    for alike in kinds.values():
        assert version
        # A group is answered as a whole, so it holds no more than one turn of one worker.
        size = max(entry_items(version, "live") // alike[0][1].rows, 1)
        groups += [alike[at : at + size] for at in range(0, len(alike), size)]
    if len(groups) == 1:
        await _answer_alike(request, groups[0])
    else:
        await asyncio.gather(*[_answer_alike(request, group) for group in groups])


def _coalescible_version(request: Request) -> Version | None:
    """Return the version, if it and the key are cached and its requests may be coalesced."""
    try:
        bodies.json_length(request)
        request.token = bearer_token(request.header(b"authorization"))
        pair = known_pair(request.token, ref_of(request))
    except BatchlineError:
        return None
    # A slow item would hold up its whole group, and a canary's traffic is split by request.
    plain = pair and pair[1].constant_cost and type(pair[1]) is not Challenged
    return pair[1] if pair and plain and not request.header(b"content-encoding") else None


async def _answer_alike(request: Request, alike: Alike) -> None:
    """Submit requests of one form as a single request, and give each caller its own rows."""
    callers, pieces = zip(*alike, strict=True)
    rows, seen = pieces[0].rows, 0

    def read(version: Version) -> common.InferRequest:
        json_length = bodies.json_length(request)
        first = rest.read_request(callers[0].body, json_length, LIMITS)
        joined = rest.join_pieces(first, pieces, LIMITS)
        if joined is None or version is not _coalescible_version(request):
            raise Conflict("these requests cannot be coalesced")
        return joined

    async def disconnected() -> list[int] | None:
        nonlocal seen
        while len(left := [n for n, caller in enumerate(callers) if caller.has_left()]) == seen:
            await asyncio.sleep(_POLL_SECONDS)
        seen = len(left)
        indexes = [n * rows + row for n in left for row in range(rows)]
        return None if seen == len(callers) else indexes

    try:
        asked, answer = await ask(
            request.token,
            ref_of(request),
            read,
            0,
            request.routing,
            disconnected,
            requests=len(callers),
        )
    except Exception as error:
        if not isinstance(error, BatchlineError):
            logger.exception("coalesced requests failed")
        for caller in callers:
            caller.answer_alone()
        return
    ids = [piece.id for piece in pieces]
    try:
        replies = _replies(asked, answer, answer.results, ids)
    except Exception:
        shares = _shares(answer.results, rows)
        replies = [_own_reply(asked, answer, *own) for own in zip(shares, ids, strict=True)]
    coding = bodies.coding(request)
    for caller, reply in zip(callers, replies, strict=True):
        caller.reply(await bodies.compressed(reply, coding) if coding else reply)


def _replies(
    asked: common.InferRequest, answer: Answer, results: Items, ids: Sequence[str | None]
) -> list[Reply]:
    """Return a reply for each id.

    Raises if an item failed, or if one tensor cannot hold all the items' outputs.
    """
    outputs = common.present(asked, binding.gather(results, True), True)
    version = answer.version
    written = rest.write_responses(asked, ids, version.model, version.number, outputs)
    return [bodies.reply(content, head) for content, head in written]


def _own_reply(asked: common.InferRequest, answer: Answer, results: Items, id: str | None) -> Reply:
    try:
        return _replies(asked, answer, results, [id])[0]
    except Exception as error:
        return string_error(as_batchline_error(error))


def _shares(results: Items, rows: int) -> list[Items]:
    """Split the results by request, with each item numbered as in its own request."""
    shares = [Items(rows) for _ in range(results.count // rows)]
    for index, row in enumerate(results.rows()):
        position, own = divmod(index, rows)
        if isinstance(row, BatchlineError):
            shares[position].errors[own] = row
        elif row is not None:
            shares[position].blocks.append(single(own, row))
    return shares


COALESCING = Coalescing(
    _answer,
    (
        b"accept-encoding",
        b"authorization",
        b"content-encoding",
        b"seldon-model",
        bodies.LENGTH_HEADER,
    ),
)
