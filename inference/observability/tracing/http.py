"""Gives HTTP routes a span for each request, if tracing is on."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from batchline.core.errors import BatchlineError
from inference.http.routes import Reply, Request, Route
from inference.observability.tracing import ON

if ON:
    from inference.observability.tracing import spans

_HEADERS = ("traceparent", "tracestate")


def traced_routes(routes: list[Route]) -> list[Route]:
    """Return the routes, with each POST in a span under the caller's `traceparent`."""
    if not ON:
        return routes
    return [replace(r, handler=_traced(r)) if r.method == "POST" else r for r in routes]


def _traced(route: Route) -> Callable[[Request], Awaitable[Reply]]:
    template = re.sub(r"\(\?P<(\w+)>[^)]*\)", r"{\1}", route.pattern)
    fields = {"http.request.method": route.method, "http.route": template}

    async def handler(request: Request) -> Reply:
        headers = {name: request.header(name.encode()) for name in _HEADERS}
        with spans.server_span(f"{route.method} {template}", headers, fields) as span:
            try:
                reply = await route.handler(request)
            except BatchlineError as error:
                reply = route.error(error)
            except Exception:
                spans.mark_failed(span)
                raise
            span.set_attribute("http.response.status_code", reply.status)
            if reply.status >= 500:
                spans.mark_failed(span)
            return reply

    return handler
