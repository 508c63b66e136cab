"""Decodes, checks and encodes small /v2 requests of the same form as one request.

Every request keeps its own id, and every item has its own result. If anything keeps the group from
being queued, such as one invalid item or the key's rate limit, each request is answered alone.
"""

import asyncio
import logging
from collections.abc import Hashable, Sequence

from batchline.codecs.oip import common, rest
from batchline.codecs.tensors import binding
from batchline.core.data.items import Items, split_evenly
from batchline.core.errors import BatchlineError, Conflict
from batchline.core.releases.policies import Canary, Challenged
from batchline.core.versions import Version
from batchline.store.queue.submissions import entry_items, new_id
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
    kinds: dict[Hashable, Alike] = {}
    version = _coalescible_version(request)
    json_length = bodies.json_length(request) if version else None
    canary = _canary_of(version)
    for caller in callers:
        if piece := version and rest.read_piece(caller.body, json_length):
            kind: Hashable = piece.form
            if canary and (key := caller.request().routing()):
                kind = kind, canary.takes(key.encode())
            kinds.setdefault(kind, []).append((caller, piece))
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
    if pair is None or request.header(b"content-encoding"):
        return None
    # A slow item would hold up its whole group.
    if not (version := pair[1]).constant_cost:
        return None
    # A request that is refused goes alone and is assigned again, so both must refuse the same.
    other = canary.version if (canary := _canary_of(version)) else version
    return version if other.constant_cost and other.signature == version.signature else None


def _canary_of(version: Version | None) -> Canary | None:
    return version.canary if isinstance(version, Challenged) else None


async def _answer_alike(request: Request, alike: Alike) -> None:
    """Submit requests of one form as a single request, and give each caller its own rows."""
    callers, pieces = zip(*alike, strict=True)
    seen = 0

    def read(version: Version) -> common.InferRequest:
        json_length = bodies.json_length(request)
        first = rest.read_request(callers[0].body, json_length, LIMITS)
        joined = rest.join_pieces(first, pieces, LIMITS)
        if joined is None or not _coalescible_version(request):
            raise Conflict("these requests cannot be coalesced")
        return joined

    async def disconnected() -> list[int] | None:
        nonlocal seen
        while len(left := [n for n, caller in enumerate(callers) if caller.has_left()]) == seen:
            await asyncio.sleep(_POLL_SECONDS)
        seen = len(left)
        return None if seen == len(callers) else left

    try:
        asked, answer = await ask(
            request.token,
            ref_of(request),
            read,
            0,
            lambda: callers[0].request().routing(),
            disconnected,
            ids=[new_id() for _ in callers],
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
        shares = split_evenly(answer.results, len(callers))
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
