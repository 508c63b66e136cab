"""Makes spans and exports them. They hold names, ids and counts, and never an item's content."""

import os
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

from django.conf import settings
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import (
    INVALID_SPAN,
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    get_current_span,
    set_span_in_context,
    use_span,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from batchline.core.errors import BatchlineError
from batchline.store.queue.settlements import Work
from batchline.store.queue.submissions import Submission

_W3C = TraceContextTextMapPropagator()
_HEADERS = (b"traceparent", b"tracestate")
_NO_PARENT = set_span_in_context(INVALID_SPAN, Context())
# An error's message may quote an item.
_QUIET: dict[str, Any] = {"record_exception": False, "set_status_on_exception": False}

# Set during a call that the sampler has passed over, so that its submissions start no trace.
unsampled = ContextVar("unsampled", default=False)


class _TraceIds(RandomIdGenerator):
    """Gives the next new trace the id by which it was sampled."""

    chosen = 0

    def generate_trace_id(self) -> int:
        chosen, self.chosen = self.chosen, 0
        return chosen or super().generate_trace_id()


_ids = _TraceIds()


@cache
def _provider() -> TracerProvider:
    """Return the process's provider. It is made on first use, and so after any fork."""
    name = os.environ.get("OTEL_SERVICE_NAME", "batchline")
    provider = TracerProvider(resource=Resource.create({"service.name": name}), id_generator=_ids)
    exporter = OTLPSpanExporter(f"{settings.BATCHLINE_TRACES_URL.rstrip('/')}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
    return provider


@cache
def _tracer() -> Tracer:
    return _provider().get_tracer("batchline")


def parent_of(headers: Mapping[bytes, bytes]) -> Context | None:
    """Return the trace that a call's headers name, if they name one."""
    if b"traceparent" not in headers:
        return None
    given = {name.decode(): headers.get(name, b"").decode("latin-1") for name in _HEADERS}
    return _W3C.extract(given)


def sample(name: str, parent: Context | None) -> int:
    """Return the trace id of an incoming call if it is sampled, and otherwise 0.

    The sampler is asked before there is a span, since even one that records nothing takes longer
    than a small request.
    """
    given = parent and get_current_span(parent).get_span_context().trace_id
    trace_id = given or random.getrandbits(128)
    result = _provider().sampler.should_sample(
        parent or _NO_PARENT, trace_id, name, SpanKind.SERVER
    )
    return 0 if result.decision is Decision.DROP else trace_id


def server_span(
    name: str, parent: Context | None, trace_id: int, fields: Mapping[str, str] | None = None
) -> AbstractContextManager[Span]:
    """Start the span of an incoming call that `sample` has given `trace_id`."""
    _ids.chosen = trace_id
    span = _tracer().start_span(name, parent or _NO_PARENT, SpanKind.SERVER, fields)
    _ids.chosen = 0
    return use_span(span, end_on_exit=True, **_QUIET)


def mark_failed(span: Span) -> None:
    span.set_status(StatusCode.ERROR)


def grpc(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def handler(token: str, data: bytes, context: Any) -> Any:
        metadata = dict(context.invocation_metadata())
        given = {
            name: metadata[name.decode()].encode() for name in _HEADERS if name.decode() in metadata
        }
        parent = parent_of(given)
        trace_id = sample("ModelInfer", parent)
        unsampled.set(not trace_id)
        with server_span("ModelInfer", parent, trace_id) if trace_id else nullcontext():
            return await method(token, data, context)

    return handler


def queued(method: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    """Wrap `method` in a span, whose id travels with the items to the worker that runs them."""

    async def traced(serving: object, submission: Submission, *more: Any) -> None:
        with _tracer().start_as_current_span(
            f"request {submission.version}", kind=SpanKind.PRODUCER, **_QUIET
        ) as span:
            if not span.is_recording():
                return await method(serving, submission, *more)
            carrier: dict[str, str] = {}
            _W3C.inject(carrier)
            submission.traceparent = carrier["traceparent"]
            try:
                await method(serving, submission, *more)
            except BatchlineError as error:
                span.set_status(StatusCode.ERROR, error.code)
                raise
            finally:
                span.set_attributes(_request_fields(submission))

    return lambda *arguments: (method if unsampled.get() else traced)(*arguments)


def _request_fields(submission: Submission) -> dict[str, Any]:
    return {
        "batchline.request.id": submission.id,
        "batchline.lane": submission.lane,
        "batchline.items": submission.items.count,
        "batchline.errors": sorted({error.code for error in submission.results.errors.values()}),
    }


def ran(version: str, batch: Sequence[Work], started: float) -> None:
    """Add a wait span and a batch span under each traced request of a batch.

    A span has one parent, so each request gets its own copy of the batch's span.
    """
    queued_at = {work.traceparent: work.since for work in batch if work.traceparent}
    if not queued_at:
        return
    ended = time.monotonic()
    epoch = time.time() - ended
    requests = {request for work in batch for request, _ in work.shares(work.block.indexes)}
    fields: dict[str, Any] = {
        "batchline.batch.id": secrets.token_hex(8),
        "batchline.batch.items": sum([len(work.block) for work in batch]),
        "batchline.batch.requests": len(requests),
    }
    for parent, since in queued_at.items():
        context = _W3C.extract({"traceparent": parent})
        for name, kind, attributes, *times in (
            ("wait", SpanKind.INTERNAL, {}, min(since, started), started),
            (f"batch {version}", SpanKind.CONSUMER, fields, started, ended),
        ):
            begin, end = (round((epoch + moment) * 1e9) for moment in times)
            _tracer().start_span(name, context, kind, attributes, start_time=begin).end(end)
