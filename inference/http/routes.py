"""Defines what a protocol handler works with: a request, a reply, and the route to the handler."""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl

from django.conf import settings

from batchline.codecs.native.errors import STATUS, error_body, error_headers
from batchline.codecs.tensors import json_tensors
from batchline.core.data.limits import Limits
from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.releases.policies import ROUTING_HEADER
from batchline.core.request_ids import REQUEST_ID_HEADER, begin_request
from batchline.core.system.reservations import UNRESERVED_BYTES, MemoryBudget, reserved
from inference.serving.auth import authenticate, known_caller
from registry.api.errors import as_batchline_error
from registry.auth.keys import bearer_token

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

JSON = "application/json"
ROUTING = ROUTING_HEADER.encode()
# Routes are cached only for paths up to this long, since any caller chooses the path.
CACHED_PATH_LENGTH = 256
LIMITS: Limits = settings.BATCHLINE_LIMITS
MEMORY = MemoryBudget(settings.BATCHLINE_BODY_MEMORY_BYTES)


class Request:
    """An HTTP request to an inference route.

    `params` holds the named groups of the route's pattern. `token` is the caller's key, and is
    empty until the key has been checked. `trace_id` is 0 if it is not traced, and None until the
    sampler has been asked.
    """

    __slots__ = ("_body", "headers", "params", "receive", "scope", "token", "trace_id")

    def __init__(
        self, scope: Scope, receive: Receive, params: Mapping[str, Any], body: bytes | None = None
    ) -> None:
        self.scope = scope
        self.receive = receive
        self.params = params
        self.token = ""
        self.trace_id: int | None = None
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._body = body

    def header(self, name: bytes) -> str:
        """Return a header's value, or "" if it is absent. `name` must be in lower case."""
        return self.headers[name].decode("latin-1") if name in self.headers else ""

    def routing(self) -> str:
        """Return the caller's routing key, which keeps it on one side of a traffic split."""
        return self.header(ROUTING)

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope["query_string"].decode("latin-1")))

    async def body(self) -> bytes:
        """Return the body, which is read only once.

        A body over the size limit, or one for which memory is short, is refused before it is read
        whole.
        """
        if self._body is None:
            reserve_body(int(self.headers.get(b"content-length", 0)))
            chunks, size, more = [], 0, True
            while more:
                message = await self.receive()
                if message["type"] != "http.request":
                    raise BadRequest("the connection closed before the body ended")
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                reserve_body(size)
                more = message.get("more_body", False)
            self._body = b"".join(chunks)
        LIMITS.check_body(len(self._body))
        reserved().admit(len(self._body))
        return self._body

    async def disconnected(self) -> None:
        """Return when the caller hangs up. Call it only after the body has been read."""
        while (await self.receive())["type"] != "http.disconnect":
            pass


def reserve_body(body_bytes: int) -> None:
    """Check the length of a body that is on its way, and reserve memory for it."""
    LIMITS.check_body(body_bytes)
    if body_bytes > UNRESERVED_BYTES:
        reserved().admit(body_bytes)


@dataclass(slots=True)
class Reply:
    """An HTTP reply.

    A body that is a list of buffers is sent without joining them. A body that is a generator is
    streamed as it yields.
    """

    body: bytes | list[bytes | memoryview] | AsyncGenerator[bytes, None] = b""
    status: int = 200
    content_type: str = JSON
    headers: dict[str, str] = field(default_factory=dict)

    def size(self) -> int:
        """Return the body's length, or 0 for a stream."""
        body = self.body
        if isinstance(body, bytes):
            return len(body)
        return sum(memoryview(chunk).nbytes for chunk in body) if isinstance(body, list) else 0

    async def send(self, send: Send) -> None:
        """Send the reply through ASGI. Returns once the server holds little of the body."""
        body = self.body
        if isinstance(body, bytes) and len(body) > UNRESERVED_BYTES:
            body = [body]
        headers = [(b"content-type", self.content_type.encode())]
        for name, value in self.headers.items():
            headers.append((name.encode(), value.encode("latin-1")))
        start = {"type": "http.response.start", "status": self.status, "headers": headers}
        if isinstance(body, bytes):
            headers.append((b"content-length", b"%d" % len(body)))
            await send(start)
            await send({"type": "http.response.body", "body": body})
            return
        if isinstance(body, list):
            headers.append((b"content-length", b"%d" % self.size()))
            await send(start)
            for chunk in body:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        else:
            try:
                await send(start)
                async for chunk in body:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            finally:
                await body.aclose()
        await send({"type": "http.response.body", "body": b""})


def json_reply(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Reply:
    return Reply(json_tensors.encode(value), status, JSON, headers or {})


def native_error(error: BatchlineError) -> Reply:
    """Return the native API's reply for an error."""
    return json_reply(error_body(error), STATUS[error.code], error_headers(error))


async def bearer(request: Request) -> str:
    """Return the request's bearer token, or raise if it is not a valid key."""
    token = bearer_token(request.header(b"authorization"))
    if known_caller(token) is None:
        await authenticate(token)
    return token


@dataclass(frozen=True)
class Route:
    """A method and a path pattern, with the handler that answers them.

    `pattern` matches the whole path, with or without a trailing slash. `credential` runs before the
    handler and returns the caller's key; None makes the route public. `error` writes any failure in
    the protocol's own shape.
    """

    method: str
    pattern: str
    handler: Callable[[Request], Awaitable[Reply]]
    error: Callable[[BatchlineError], Reply] = native_error
    credential: Callable[[Request], Awaitable[str]] | None = bearer

    async def respond(self, request: Request) -> Reply:
        """Check the key and run the handler. Any exception becomes an error reply."""
        id = begin_request()
        try:
            if self.credential:
                request.token = await self.credential(request)
            reply = await self.handler(request)
            if (size := reply.size()) > UNRESERVED_BYTES:
                reserved().keep_only(size)
        except Exception as error:
            reply = self.error(as_batchline_error(error))
        reply.headers = {REQUEST_ID_HEADER: id} | reply.headers
        return reply


def find_route(
    routes: Sequence[Route], method: str, path: str
) -> tuple[Route, dict[str, Any]] | None:
    """Return the first route that matches, with its path parameters, or None.

    If the path matches and the method does not, return a route that replies 405.
    """
    matches = [(r, match) for r in routes if (match := re.fullmatch(f"(?:{r.pattern})/?", path))]
    for route, match in matches:
        if route.method == ("GET" if method == "HEAD" else method):
            return route, match.groupdict()
    if not matches:
        return None
    first = matches[0][0]
    allowed = ", ".join(dict.fromkeys(route.method for route, _ in matches))

    async def wrong_method(_: Request) -> Reply:
        reply = first.error(BadRequest(f"this route takes {allowed}, not {method}"))
        return Reply(reply.body, 405, reply.content_type, {"Allow": allowed})

    return Route(method, first.pattern, wrong_method, credential=None), {}
