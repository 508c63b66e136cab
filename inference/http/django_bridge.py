"""Lets DRF views run on the event loop, and plain routes run as Django views.

`batchline.asgi` serves both kinds on the event loop. Django's own handler, as under WSGI or the
test client, reaches the same code through `urlpatterns`.
"""

import asyncio
import io
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from django.core.handlers.asgi import ASGIRequest
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import MethodNotAllowed
from rest_framework.request import Request as DrfRequest
from rest_framework.response import Response
from rest_framework.views import APIView

from batchline.core.request_ids import REQUEST_ID_HEADER, begin_request
from inference.http.routes import Reply, Request, Route, find_route
from inference.protocols.exchange import plain_body
from inference.serving.auth import authenticate
from inference.serving.cancellation import DisconnectWaiter
from inference.serving.context import run_from_thread
from registry.auth.keys import bearer_token

_CHUNK_BYTES = 2**20


class Payload(NamedTuple):
    """What a view's handler returns: the parts of a DRF `Response`.

    A real `Response` is built only under Django's handler, because it is slow to make.
    """

    data: object
    status: int = 200
    headers: dict[str, str] | None = None
    content_type: str | None = None


class BearerToken(BaseAuthentication):
    """Sets `request.auth` to the bearer token, without checking it.

    The route or `LoopView.answer` checks the token, because that must not block the event loop.
    """

    def authenticate(self, request: DrfRequest) -> tuple[None, str]:
        return None, bearer_token(request._request.META.get("HTTP_AUTHORIZATION", ""))


class LoopView(APIView):
    """A DRF view that runs on the event loop.

    Its handlers are coroutines named `on_get`, `on_post` and `on_delete`, and return a `Payload`.
    """

    authentication_classes = (BearerToken,)
    permission_classes = ()
    disconnected: DisconnectWaiter | None = None

    @property
    def allowed_methods(self) -> list[str]:
        return [name.upper() for name in ("get", "post", "delete") if hasattr(self, f"on_{name}")]

    def perform_authentication(self, request: DrfRequest) -> None:
        """Set `request.auth` at once. DRF's lazy lookup takes several times as long."""
        request.user, request.auth = BearerToken().authenticate(request)  # type: ignore[assignment]

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        """Answer a request from Django's handler, by running `answer` on the event loop."""

        async def answer() -> tuple[str, Payload]:
            return begin_request(), await self.answer(request, kwargs, False)

        id, (data, status, headers, label) = run_from_thread(answer())
        headers = {REQUEST_ID_HEADER: id} | (headers or {})
        response = Response(data, status, headers=headers, content_type=label)
        return self.finalize_response(self.request, response)

    def begin(self, raw: HttpRequest, params: Any) -> None:
        """Give the view its request, as `APIView.dispatch` does first."""
        self.args, self.kwargs, self.headers = (), params, {}
        self.request = self.initialize_request(raw)

    def end(self) -> None:
        """Undo DRF's reference cycles, which would hold the body until the collector next ran."""
        vars(self.request).clear()
        vars(self).clear()

    async def answer(self, raw: HttpRequest, params: Any, key_checked: bool) -> Payload:
        """Do what `APIView.dispatch` does, but await the handler and return a `Payload`."""
        self.begin(raw, params)
        request = self.request
        try:
            self.initial(request)
            if not key_checked:
                await authenticate(str(request.auth))
            handler = getattr(self, f"on_{str(raw.method).lower()}", None)
            if handler is None:
                raise MethodNotAllowed(str(raw.method))
            payload: Payload = await handler(request, **params)
        except Exception as error:
            response = self.handle_exception(error)
            headers = {name: value for name, value in response.items() if name != "Content-Type"}
            return Payload(response.data, response.status_code, headers)
        return payload

    @classmethod
    def routes(cls, pattern: str) -> list[Route]:
        """Return a route for each of the view's methods, to serve it without Django's handler."""

        async def handler(request: Request) -> Reply:
            raw = django_request(request, await plain_body(request))
            view = cls()
            view.disconnected = request.disconnected
            data, status, headers, label = await view.answer(raw, request.params, True)
            renderer: Any = view.request.accepted_renderer
            view.end()
            return Reply(renderer.render(data), status, label or renderer.media_type, headers or {})

        return [Route(method, pattern, handler) for method in cls().allowed_methods]


def django_request(request: Request, body: bytes) -> HttpRequest:
    """Return Django's form of a request whose body has been read, and is within its limit."""
    raw = ASGIRequest(request.scope, io.BytesIO(body))
    # DRF reads a body with no declared length, such as a chunked one, as empty.
    raw.META["CONTENT_LENGTH"] = str(len(body))
    vars(raw)["_body"] = body
    return raw


def django_view(routes: Sequence[Route]) -> Callable[..., HttpResponseBase]:
    """Return one Django view that serves the plain `routes`."""

    @csrf_exempt
    def view(raw: HttpRequest, **_: str) -> HttpResponseBase:
        found = find_route(routes, str(raw.method), raw.path_info)
        if found is None:
            raise Http404
        scope = {
            "method": raw.method,
            "path": raw.path_info,
            "query_string": raw.META.get("QUERY_STRING", "").encode("latin-1"),
            "headers": [
                (name.lower().encode(), str(value).encode("latin-1"))
                for name, value in raw.headers.items()
                if value
            ],
        }
        ended = False

        async def receive() -> dict[str, Any]:
            nonlocal ended
            if ended:
                await asyncio.Future()
            chunk = await asyncio.to_thread(raw.read, _CHUNK_BYTES)
            ended = not chunk
            return {"type": "http.request", "body": chunk, "more_body": not ended}

        reply = run_from_thread(found[0].respond(Request(scope, receive, found[1])))
        options: Any = {"status": reply.status, "content_type": reply.content_type}
        if isinstance(reply.body, AsyncGenerator):
            return StreamingHttpResponse(from_loop(reply.body), headers=reply.headers, **options)
        content = reply.body if isinstance(reply.body, bytes) else b"".join(reply.body)
        return HttpResponse(content, headers=reply.headers, **options)

    return view


def from_loop(chunks: AsyncGenerator[bytes, None]) -> Iterator[bytes]:
    """Iterate, from a thread, over a generator that runs on the event loop."""

    async def step() -> bytes | None:
        return await anext(chunks, None)

    try:
        yield from iter(lambda: run_from_thread(step()) or b"", b"")
    finally:
        run_from_thread(chunks.aclose())
