"""Joins small requests to /v2's infer route."""

from collections.abc import Sequence

from batchline.codecs.oip import common, rest
from batchline.codecs.tensors import binding
from batchline.core.data.items import Items, split_evenly
from batchline.core.versions import Version
from inference.http.fastpath.joining import Group, Joiner
from inference.http.routes import LIMITS, Reply
from inference.protocols.exchange import ref_of, string_error
from inference.protocols.v2 import bodies
from inference.protocols.v2.infer import check_request
from inference.serving.submit import CheckedRequest
from registry.api.errors import as_batchline_error


class InferJoiner(Joiner[rest.RequestData]):
    """Reads the requests' tensors as one tensor each, and gives each caller its own rows."""

    HEADERS = (*Joiner.HEADERS, b"accept-encoding", b"seldon-model", bodies.LENGTH_HEADER)
    _json_length: int | None = None

    def ref(self) -> str:
        self._json_length = bodies.json_length(self.request)
        return ref_of(self.request)

    def read(self, body: bytes) -> rest.RequestData | None:
        return rest.read_piece(body, self._json_length)

    async def replies(self, group: Group, pieces: Sequence[rest.RequestData]) -> list[Reply]:
        asked: common.InferRequest
        ids = [piece.id for piece in pieces]

        def prepare(version: Version) -> CheckedRequest:
            nonlocal asked
            asked = rest.join_pieces(pieces, LIMITS)
            return check_request(version, asked, None, ids)

        answer = await group.submit(prepare)
        version = answer.version
        try:
            replies = _replies(asked, version, answer.results, ids)
        except Exception:
            shares = split_evenly(answer.results, len(ids))
            replies = [_own_reply(asked, version, *own) for own in zip(shares, ids, strict=True)]
        if coding := bodies.coding(self.request):
            return [await bodies.compressed(reply, coding) for reply in replies]
        return replies


def _replies(
    asked: common.InferRequest, version: Version, results: Items, ids: Sequence[str | None]
) -> list[Reply]:
    """Return a reply for each id.

    Raises if an item failed, or if one tensor cannot hold all the items' outputs.
    """
    outputs = common.present(asked, binding.gather(results, True), True)
    written = rest.write_responses(asked, ids, version.model, version.number, outputs)
    return [bodies.reply(content, head) for content, head in written]


def _own_reply(
    asked: common.InferRequest, version: Version, results: Items, id: str | None
) -> Reply:
    try:
        return _replies(asked, version, results, [id])[0]
    except Exception as error:
        return string_error(as_batchline_error(error))
