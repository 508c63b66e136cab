"""Serves Alibaba EAS's route for TensorFlow-style protobuf, with its signed requests."""

import hmac
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from batchline.codecs import eas
from batchline.codecs.kserve_v1 import check_signature_name
from batchline.codecs.native.errors import error_headers
from batchline.codecs.tensors import binding
from batchline.codecs.tensors.elements import BadElement
from batchline.core.data.checks import check_output_names
from batchline.core.errors import BatchlineError, Unauthenticated
from batchline.core.names import parse_ref
from batchline.core.versions import Version
from inference.http.routes import LIMITS, Reply, Request, Route, bearer
from inference.protocols.exchange import answer_headers, answer_to, plain_body, status_of, text_of
from inference.serving.auth import authenticate
from inference.serving.context import serving_context
from inference.serving.submit import CheckedRequest
from registry.auth.keys import signing_tokens

# The official client sends its local time labelled GMT, and time zones reach 14 hours from it.
_MAX_CLOCK_DIFFERENCE = timedelta(hours=15)
_NOT_SIGNED = "the signature matches no signing key of this model"


async def _predict(request: Request) -> Reply:
    if _is_signed(request):
        digest = eas.body_digest(await request.body())
        if digest != request.header(b"content-md5"):
            raise Unauthenticated("the body is not the one that was signed", "Content-MD5")
    body = await plain_body(request)
    stacked = False

    def prepare(version: Version) -> CheckedRequest:
        nonlocal stacked
        try:
            asked = eas.read_request(body, LIMITS)
        except BadElement as error:
            raise binding.at_row(version, error, by_rank=True) from None
        check_signature_name(version, asked.signature_name)
        outputs = check_output_names(version.signature, asked.output_filter)
        binding.check_carried(eas.FORMAT, eas.CANNOT_CARRY, version.signature, outputs)
        items, stacked = binding.bind_by_rank(version, list(asked.tensors.items()), LIMITS)
        binding.raise_first_error(items)
        return CheckedRequest(items, outputs)

    ref = request.params["ref"]
    answer = await answer_to(request, ref, prepare, len(body))
    content = eas.write_response(binding.gather(answer.results, stacked))
    return Reply(content, 200, "application/octet-stream", answer_headers(answer))


async def _credential(request: Request) -> str:
    """Return the caller's key, once it is checked.

    The caller sends a signature, a bearer key, or the bare key that EAS's client sends to a
    `custom_url`.
    """
    header = request.header(b"authorization")
    if _is_signed(request):
        try:
            token = await _signer(request)
        except Unauthenticated:
            if not await serving_context().registry_cache.sync():
                raise
            token = await _signer(request)
    elif header and " " not in header:
        token = header
    else:
        return await bearer(request)
    await authenticate(token)
    return token


def _is_signed(request: Request) -> bool:
    return request.header(b"authorization").startswith("EAS ")


async def _signer(request: Request) -> str:
    """Return the key that signed the request.

    The signature covers the body's digest, so it can be checked before the body is read.
    """
    ref, date = request.params["ref"], request.header(b"date")
    _check_date(date)
    signed = request.header(b"content-md5"), request.header(b"content-type"), date
    given = request.header(b"authorization").encode()
    for token in await serving_context().registry_cache.get(_tokens_of, parse_ref(ref).model):
        expected = eas.authorization(token, *signed, f"/api/predict/{ref}")
        if hmac.compare_digest(expected.encode(), given):
            return token
    raise Unauthenticated(_NOT_SIGNED)


def _check_date(date: str) -> None:
    try:
        sent = parsedate_to_datetime(date).replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise Unauthenticated("a signed request needs an HTTP date", "Date") from None
    if abs(datetime.now(UTC) - sent) > _MAX_CLOCK_DIFFERENCE:
        raise Unauthenticated("more than 15 hours from the server's clock", "Date")


def _tokens_of(model: str) -> list[str]:
    # Raised, so that unknown names from callers without a key cannot evict real cache entries.
    if not (tokens := signing_tokens(model)):
        raise Unauthenticated(_NOT_SIGNED)
    return tokens


def _error(error: BatchlineError) -> Reply:
    text = text_of(error).encode()
    return Reply(text, status_of(error), "text/plain; charset=utf-8", error_headers(error))


ROUTES = [Route("POST", "/api/predict/(?P<ref>[^/]+)", _predict, _error, _credential)]
