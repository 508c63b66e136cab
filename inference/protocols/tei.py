"""Serves the routes of Text Embeddings Inference (TEI), under the base URL `/tei/MODEL`.

Only workers have a version's tokenizer, so `/tokenize` and `/info` are items too. The translator
answers them without calling the model.
"""

import asyncio
from functools import partial

from batchline.codecs.native.errors import error_headers
from batchline.codecs.retrieval import tei
from batchline.core.errors import BatchlineError, Overloaded
from batchline.core.versions import Version
from inference.http.routes import LIMITS, Reply, Request, Route, bearer, json_reply
from inference.protocols.exchange import (
    answer_headers,
    answer_to,
    bounded_json,
    status_of,
    text_of,
)
from inference.protocols.listing import answering_version
from inference.serving.auth import AnyName, authenticate, current_version
from inference.serving.submit import CheckedRequest, submit

# An other name may hold slashes.
_BASE = "/tei/(?P<ref>.+?)"
# The tokens of a longer body take long enough to write that the event loop should not wait.
_THREAD_BYTES = 2**14
# TEI's status and `error_type`, where they are not our usual status and "Validation".
_ERRORS = {
    "bad_request": (422, "Validation"),
    "invalid_input": (422, "Validation"),
    "rate_limited": (429, "Overloaded"),
    "unavailable": (503, "Unhealthy"),
    "deadline_exceeded": (504, "Overloaded"),
    "internal": (500, "Backend"),
    **dict.fromkeys(["model_error", "invalid_output", "worker_crashed"], (424, "Backend")),
}


async def _run(kind: type[tei.TeiRequest] | None, request: Request) -> Reply:
    body = await bounded_json(request)
    asked = tei.read(body, kind)

    def prepare(version: Version) -> CheckedRequest:
        return CheckedRequest(asked.items(version, LIMITS))

    answer = await answer_to(request, _ref(request), prepare, len(body))
    write = partial(asked.reply, answer.version, answer.results)
    slow = kind is tei.TeiTokenize and len(body) > _THREAD_BYTES
    content = await asyncio.to_thread(write) if slow else write()
    return json_reply(content, headers=answer_headers(answer))


async def _info(request: Request) -> Reply:
    ref = _ref(request)
    # By its number, so that neither a canary nor a shadow gets the question.
    answer = await submit(
        request.token,
        str(await current_version(request.token, ref)),
        lambda version: CheckedRequest(tei.info_items(version, LIMITS), from_caller=False),
    )
    content = tei.info(ref.partition("@")[0], answer.version, answer.results, LIMITS)
    return json_reply(content, headers=answer_headers(answer))


async def _health(request: Request) -> Reply:
    await answering_version(request.token, _ref(request))
    return Reply(content_type="text/plain")


def _ref(request: Request) -> AnyName:
    # Clients add `/embed` to a base URL that may end in a slash.
    return AnyName(request.params["ref"].rstrip("/"))


async def _key(request: Request) -> str:
    """Return the request's key. LlamaIndex's reranker sends it without `Bearer`."""
    token = request.header(b"authorization").strip()
    if not token or " " in token:
        return await bearer(request)
    await authenticate(token)
    return token


def _error(error: BatchlineError) -> Reply:
    status, kind = _ERRORS.get(error.code, (status_of(error), "Validation"))
    if isinstance(error, tei.EmptyInput):
        status, kind = 400, "Empty"
    elif isinstance(error, Overloaded):
        status, kind = 429, "Overloaded"
    return json_reply({"error": text_of(error), "error_type": kind}, status, error_headers(error))


ROUTES = [
    Route(method, _BASE + path, handler, _error, _key)
    for method, path, handler in (
        ("POST", "/embed", partial(_run, tei.TeiEmbed)),
        ("POST", "/rerank", partial(_run, tei.TeiRerank)),
        ("POST", "/tokenize", partial(_run, tei.TeiTokenize)),
        ("GET", "/info", _info),
        ("GET", "/health", _health),
        # These come last, since they match every path above.
        ("POST", "", partial(_run, None)),
        ("GET", "", _health),
    )
]
