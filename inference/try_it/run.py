"""Runs one item as a user of the admin, and saves an item as an example."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from django.db import transaction

from batchline.codecs.native import json_body
from batchline.core.config.options import error_text, to_data
from batchline.core.config.version_config import MAX_CONFIG_BYTES, Example
from batchline.core.data.generation import Piece
from batchline.core.errors import BadRequest, TooLarge
from batchline.core.names import Ref
from batchline.core.request_ids import begin_request
from batchline.core.versions import Version
from inference.api.serializers import InferenceSerializer
from inference.http.routes import LIMITS, Request
from inference.serving.auth import LoggedIn
from inference.serving.streaming import Stream
from inference.serving.submit import Answer, CheckedRequest, submit
from registry.auth.keys import Caller
from registry.models import ApiKey, RegisteredModel
from registry.teams.reach import reach_of
from registry.versions.edits import edit_version
from registry.versions.resolve import find_version

# Every web process holds a version's examples, and every load runs them.
MAX_EXAMPLE_BYTES = 4 * 2**20


def logged_in(user: Any) -> LoggedIn:
    """Return the token with which an admin user may predict on the models that they reach.

    Its id starts with "user", which no key's id does.
    """
    token = LoggedIn(f"user{user.pk}")
    token.caller = Caller(str(token), user.get_username(), ApiKey.Scope.PREDICT, reach_of(user))
    return token


async def run(
    token: LoggedIn, ref: str, body: bytes, streamed: bool
) -> AsyncGenerator[Piece | Answer, None]:
    """Submit a body of the native API. Yield any generated pieces, and then the answer."""

    def prepare(version: Version) -> CheckedRequest:
        data = json_body.read_request(body, LIMITS)
        return InferenceSerializer(data=data, context={"version": version}).checked_request()

    LIMITS.check_body(len(body))
    begin_request()
    if not streamed:
        yield await submit(token, ref, prepare, size=len(body))
        return
    # Django cancels this generator when the browser leaves, so nothing need be received.
    request = Request({"headers": []}, asyncio.Future, {}, body)
    request.token = token
    stream = await Stream.open(request, ref, prepare)
    async with aclosing(stream.pieces()) as pieces:
        async for _, piece in pieces:
            yield piece
    yield stream.answer


@transaction.atomic
def save_example(ref: Ref, text: str, with_outputs: bool, who: str) -> int:
    """Add an example, given as JSON, unless the version has it. Return its number, from 1."""
    if len(text) > MAX_EXAMPLE_BYTES:
        raise TooLarge(f"an example that is saved here holds at most {MAX_EXAMPLE_BYTES} bytes")
    try:
        example = msgspec.json.decode(text, type=Example)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRequest(error_text(error), "example") from None
    if not with_outputs:
        example = msgspec.structs.replace(example, outputs={})
    RegisteredModel.lock(find_version(ref).model_id)
    version = find_version(ref)
    examples = version.config.examples
    if example not in examples:
        if len(version.config_json) + len(text) > MAX_CONFIG_BYTES:
            raise TooLarge(f"the config of {version} is full; remove an example first")
        examples += (example,)
        edit_version(version, {"examples": to_data(examples)}, trust_code=False, edited_by=who)
    return examples.index(example) + 1
