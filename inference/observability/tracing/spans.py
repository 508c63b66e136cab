"""Makes spans and exports them. They hold names, ids and counts, and never an item's content."""

import os
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any, Protocol

import redis.asyncio
from django.conf import settings
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from batchline.core.errors import BatchlineError
from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.submissions import Submission
from batchline.store.telemetry import traces
from registry.redis_client import shared_redis

_W3C = TraceContextTextMapPropagator()
# An error's message may quote an item.
_QUIET: dict[str, Any] = {"record_exception": False, "set_status_on_exception": False}


class _HasRedis(Protocol):
    """The part of the serving context that a span needs."""

    redis: redis.asyncio.Redis


@cache
def _tracer() -> Tracer:
    """Return the process's tracer. It is made on first use, and so after any fork."""
    name = os.environ.get("OTEL_SERVICE_NAME", "batchline")
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    exporter = OTLPSpanExporter(f"{settings.BATCHLINE_TRACES_URL.rstrip('/')}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
    return provider.get_tracer("batchline")


def server_span(
    name: str, headers: Mapping[str, str], fields: Mapping[str, str] | None = None
) -> AbstractContextManager[Span]:
    """Start the span of an incoming call, under the caller's if `headers` name one."""
    parent = _W3C.extract(headers)
    return _tracer().start_as_current_span(name, parent, SpanKind.SERVER, fields, **_QUIET)


def mark_failed(span: Span) -> None:
    span.set_status(StatusCode.ERROR)


def grpc(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def handler(token: str, data: bytes, context: Any) -> Any:
        with server_span("ModelInfer", dict(context.invocation_metadata())):
            return await method(token, data, context)

    return handler


def queued(method: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    """Wrap `method` in a span, whose id is kept in Redis for the worker that runs the items."""

    async def traced(serving: _HasRedis, submission: Submission, *more: Any, **named: Any) -> None:
        # A retry's id is replaced by that of the first attempt.
        id = submission.id
        with _tracer().start_as_current_span(
            f"request {submission.version}", kind=SpanKind.PRODUCER, **_QUIET
        ) as span:
            if not span.is_recording():
                return await method(serving, submission, *more, **named)
            carrier: dict[str, str] = {}
            _W3C.inject(carrier)
            with suppress(*REDIS_ERRORS):
                await traces.remember(
                    serving.redis, id, carrier["traceparent"], submission.timeout_ms
                )
            stays_queued = False
            try:
                await method(serving, submission, *more, **named)
                stays_queued = submission.record is not None and submission.id == id
            except BatchlineError as error:
                span.set_status(StatusCode.ERROR, error.code)
                raise
            finally:
                span.set_attributes(_request_fields(submission))
                if not stays_queued:
                    with suppress(*REDIS_ERRORS):
                        await traces.forget(serving.redis, id)

    return traced


def _request_fields(submission: Submission) -> dict[str, Any]:
    return {
        "batchline.request.id": submission.id,
        "batchline.lane": submission.lane,
        "batchline.items": submission.items.count,
        "batchline.errors": sorted({error.code for error in submission.results.errors.values()}),
    }


def ran(version: str, queued_at: Mapping[str, float], started: float, size: int) -> None:
    """Add a wait span and a batch span under each traced request of a batch.

    A span has one parent, so each request gets its own copy of the batch's span.
    """
    ended = time.monotonic()
    epoch = time.time() - ended
    fields: dict[str, Any] = {
        "batchline.batch.id": secrets.token_hex(8),
        "batchline.batch.items": size,
        "batchline.batch.requests": len(queued_at),
    }
    with suppress(*REDIS_ERRORS):
        for request, parent in traces.parents(shared_redis(), list(queued_at)).items():
            context = _W3C.extract({"traceparent": parent})
            for name, kind, attributes, *times in (
                ("wait", SpanKind.INTERNAL, {}, min(queued_at[request], started), started),
                (f"batch {version}", SpanKind.CONSUMER, fields, started, ended),
            ):
                begin, end = (round((epoch + moment) * 1e9) for moment in times)
                _tracer().start_span(name, context, kind, attributes, start_time=begin).end(end)
