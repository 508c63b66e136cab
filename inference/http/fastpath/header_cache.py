"""Parses and caches the head (request line and headers) of a POST to an inference route.

A client sends the same few heads again and again, so each is parsed only once.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import httptools

from batchline.core.errors import BatchlineError
from batchline.path_prefix import unprefixed
from inference.http.fastpath.joining import Joiner
from inference.http.fastpath.native import PredictJoiner
from inference.http.fastpath.v2 import InferJoiner
from inference.http.routes import CACHED_PATH_LENGTH, LIMITS, Route, Scope, find_route
from inference.protocols.v2.rest import INFER
from inference.serving.auth import known_caller
from inference.urls import PREDICT, ROUTES
from registry.auth.keys import bearer_token

# A longer head is left to uvicorn.
MAX_BYTES = 2**12
_UNUSUAL_HEADERS = {b"expect", b"transfer-encoding"}
_JOINERS: dict[str, type[Joiner[Any]]] = {PREDICT: PredictJoiner, INFER: InferJoiner}


@dataclass(frozen=True, slots=True)
class RequestHead:
    """A parsed head, with the route that it leads to. Requests with the same head share it."""

    route: Route
    params: dict[str, Any]
    scope: Scope
    headers: dict[bytes, bytes]
    body_bytes: int
    # Set if the route coalesces. Requests with equal keys may share a group.
    joiner: type[Joiner[Any]] | None
    group_key: str | None

    def may_read_body(self) -> bool:
        """Return whether the body may be read before the route runs.

        That needs a key that is already in the cache, and a length within the limit.
        """
        try:
            token = bearer_token(self.headers.get(b"authorization", b"").decode())
            return self.body_bytes <= LIMITS.max_body_bytes and known_caller(token) is not None
        except (BatchlineError, UnicodeError):
            return False


class _ParsedHead:
    """Collects the URL and the headers from httptools' callbacks."""

    def __init__(self, text: bytes) -> None:
        self.url = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.ordinary = False
        self._parser = httptools.HttpRequestParser(self)
        # An offer to upgrade, such as h2c, is declined by answering as usual.
        with suppress(httptools.HttpParserUpgrade):
            self._parser.feed_data(text)
        del self._parser

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self.ordinary = parser.get_http_version() == "1.1" and parser.should_keep_alive()


@lru_cache(maxsize=4096)
def read_head(text: bytes) -> RequestHead | None:
    """Return the parsed head, or None if the request must be left to uvicorn.

    `text` starts with POST and ends at the first empty line. The fast path takes only HTTP/1.1 with
    keep-alive, a declared length, no `Expect` header, and a plain path without a query.
    """
    try:
        parsed = _ParsedHead(text)
    except httptools.HttpParserError:
        return None
    url, headers = parsed.url, dict(parsed.headers)
    found = parsed.ordinary and len(url) <= CACHED_PATH_LENGTH and _plain_route(url)
    if not found or b"content-length" not in headers or headers.keys() & _UNUSUAL_HEADERS:
        return None
    route, params = found
    scope = {"type": "http", "method": "POST", "path": unprefixed(url.decode()), "raw_path": url}
    joiner = _JOINERS.get(route.pattern)
    group_key = repr((url, *map(headers.get, joiner.HEADERS))) if joiner else None
    return RequestHead(
        route,
        params,
        scope | {"query_string": b"", "headers": parsed.headers},
        headers,
        int(headers[b"content-length"]),
        joiner,
        group_key,
    )


@lru_cache(maxsize=4096)
def _plain_route(url: bytes) -> tuple[Route, dict[str, Any]] | None:
    if not url.isascii() or any(mark in url for mark in b"?%#"):
        return None
    return find_route(ROUTES, "POST", unprefixed(url.decode()))
