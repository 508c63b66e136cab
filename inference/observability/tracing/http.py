"""Gives HTTP routes a span for each request that is sampled, if tracing is on."""

import re
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from functools import cache

from batchline.core.errors import BatchlineError
from inference.http.routes import Reply, Request, Route
from inference.observability.tracing import ON

if ON:
    from inference.observability.tracing import spans


def traced_routes(routes: list[Route]) -> list[Route]:
    """Return the routes, with each POST in a span under the caller's `traceparent`."""
    return [_traced(route) if ON and route.method == "POST" else route for route in routes]


def sample(route: Route, headers: Mapping[bytes, bytes]) -> int:
    """Return a request's trace id if it is sampled, and otherwise 0. Call this only if `ON`."""
    return spans.sample(f"{route.method} {_template(route.pattern)}", spans.parent_of(headers))


@cache
def _template(pattern: str) -> str:
    return re.sub(r"\(\?P<(\w+)>[^)]*\)", r"{\1}", pattern)


def _traced(route: Route) -> Route:
    template = _template(route.pattern)
    name = f"{route.method} {template}"
    fields = {"http.request.method": route.method, "http.route": template}

    def handler(request: Request) -> Awaitable[Reply]:
        trace_id = sample(route, request.headers) if request.trace_id is None else request.trace_id
        spans.unsampled.set(not trace_id)
        return in_span(request, trace_id) if trace_id else route.handler(request)

    async def in_span(request: Request, trace_id: int) -> Reply:
        with spans.server_span(name, spans.parent_of(request.headers), trace_id, fields) as span:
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

    return replace(route, handler=handler)
