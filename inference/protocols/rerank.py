"""Serves the rerank routes of Cohere and vLLM. TEI's own `/rerank` is under a model's base URL."""

import msgspec

from batchline.codecs import strict_json
from batchline.codecs.native.errors import error_headers
from batchline.codecs.retrieval.cohere import Rerank
from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.versions import Version
from inference.http.routes import LIMITS, Reply, Request, Route, json_reply
from inference.protocols.exchange import (
    answer_headers,
    answer_to,
    bounded_json,
    status_of,
    text_of,
)
from inference.serving.auth import AnyName
from inference.serving.submit import CheckedRequest

_RERANK = msgspec.json.Decoder(Rerank)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


async def _rerank(request: Request) -> Reply:
    body = await bounded_json(request)
    if "texts" in strict_json.decode(body, _FIELDS):
        raise BadRequest("this is TEI's form, which goes to /tei/MODEL/rerank", "texts")
    asked = strict_json.decode(body, _RERANK)

    def prepare(version: Version) -> CheckedRequest:
        return CheckedRequest(asked.items(version, LIMITS))

    answer = await answer_to(request, AnyName(asked.model), prepare, len(body))
    content = asked.reply(answer.id, answer.version, answer.results)
    return json_reply(content, headers=answer_headers(answer))


def _error(error: BatchlineError) -> Reply:
    """Return an error with Cohere's `message`, and vLLM's `error`."""
    status, message = status_of(error), text_of(error)
    detail = {"message": message, "type": error.code, "param": error.path, "code": status}
    return json_reply({"message": message, "error": detail}, status, error_headers(error))


ROUTES = [Route("POST", f"{prefix}/rerank", _rerank, _error) for prefix in ("/v1", "/v2", "")]
