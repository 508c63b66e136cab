"""Gives HTTP routes a span for each request that is sampled, if tracing is on."""

import re
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Any

from batchline.core.errors import BatchlineError
from inference.http.routes import CoalescedRequest, Reply, Request, Route
from inference.observability.tracing import ON

if ON:
    from inference.observability.tracing import spans


def traced_routes(routes: list[Route]) -> list[Route]:
    """Return the routes, with each POST in a span under the caller's `traceparent`."""
    return [_traced(route) if ON and route.method == "POST" else route for route in routes]


def _traced(route: Route) -> Route:
    template = re.sub(r"\(\?P<(\w+)>[^)]*\)", r"{\1}", route.pattern)
    name = f"{route.method} {template}"
    fields = {"http.request.method": route.method, "http.route": template}

    def handler(request: Request) -> Awaitable[Reply]:
        parent = spans.parent_of(request.headers)
        trace_id = request.trace_id or spans.sample(name, parent)
        spans.unsampled.set(not trace_id)
        return in_span(request, parent, trace_id) if trace_id else route.handler(request)

    async def in_span(request: Request, parent: Any, trace_id: int) -> Reply:
        with spans.server_span(name, parent, trace_id, fields) as span:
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

    async def coalesced(request: Request, callers: Sequence[CoalescedRequest]) -> None:
        """Answer each sampled request alone, since a trace follows one request."""
        others = []
        for caller in callers:
            if trace_id := spans.sample(name, spans.parent_of(caller.headers_by_name)):
                caller.answer_alone(trace_id)
            else:
                others.append(caller)
        spans.unsampled.set(True)
        assert route.coalescing
        await route.coalescing.handler(request, others)

    coalescing = route.coalescing and route.coalescing._replace(handler=coalesced)
    return replace(route, handler=handler, coalescing=coalescing)
