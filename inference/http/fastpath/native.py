"""Joins small JSON requests to the native `predict` route. Its view and serializer run once."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchline.codecs.native import json_body
from batchline.codecs.native.output_columns import COLUMNS_HEADER
from batchline.codecs.tensors import binding, json_tensors
from batchline.core.data.items import split_evenly
from batchline.core.data.parameters import parameters_key
from batchline.core.errors import BatchlineError
from batchline.core.versions import Version
from inference.api.views import PredictView, answered
from inference.http.django_bridge import django_request
from inference.http.fastpath.joining import Group, Joiner
from inference.http.routes import JSON, LIMITS, Reply
from inference.serving.submit import Answer, CheckedRequest

_COLUMNS = COLUMNS_HEADER.lower().encode()


class _Piece(NamedTuple):
    form: Hashable
    rows: int
    body: json_body.NativeRequest


class PredictJoiner(Joiner[_Piece]):
    """Gives the view the items of all the requests as one body, and divides its reply."""

    HEADERS = (*Joiner.HEADERS, b"content-type", b"accept", _COLUMNS)

    def ref(self) -> str | None:
        header = self.request.header
        is_json = header(b"content-type").partition(";")[0] == JSON
        ref: str = self.request.params["ref"]
        return ref if is_json and header(b"accept") in ("", "*/*", JSON) else None

    def read(self, body: bytes) -> _Piece | None:
        try:
            asked = json_body.read_request(body, LIMITS)
        except BatchlineError:
            return None
        rows, parameters = len(asked.ids), parameters_key(asked.parameters)
        form = rows, parameters, asked.timeout_ms, asked.trace, asked.callback_url, *asked.outputs
        return _Piece(form, rows, asked)

    async def replies(self, group: Group, pieces: Sequence[_Piece]) -> list[Reply]:
        ids = [id for piece in pieces for id in piece.body.ids]
        items = [item for piece in pieces for item in piece.body.items]
        view = PredictView()
        view.begin(django_request(self.request, b""), self.request.params)
        request: Any = view.request
        request.parsed = replace(pieces[0].body, ids=ids, items=items)

        def prepare(version: Version) -> CheckedRequest:
            checked = view.prepare(version)
            binding.raise_first_error(checked.items)
            return checked

        try:
            view.initial(request)
            answer = await group.submit(prepare)
        finally:
            view.end()
        with_columns = _COLUMNS in self.request.headers
        if answer.results.errors:
            return [_reply(each, with_columns) for each in _apart(answer, group.ids)]
        body: Any = answered(answer, with_columns=with_columns).data
        results, rows, replies = body["results"], pieces[0].rows, []
        for at, id in enumerate(group.ids):
            body["id"], body["results"] = id, results[at * rows : (at + 1) * rows]
            replies.append(Reply(json_tensors.encode(body)))
        return replies


def _apart(answer: Answer, ids: Sequence[str]) -> list[Answer]:
    """Return the answer that each request would have had alone."""
    answers = []
    for at, results in enumerate(split_evenly(answer.results, len(ids))):
        item_ids = answer.checked.item_ids[at * results.count : (at + 1) * results.count]
        checked = replace(answer.checked, item_ids=item_ids)
        answers.append(Answer(ids[at], answer.version, checked, results))
    return answers


def _reply(answer: Answer, with_columns: bool) -> Reply:
    payload = answered(answer, with_columns=with_columns)
    return Reply(json_tensors.encode(payload.data), payload.status)
