"""Makes OpenTelemetry traces that lead from a request to its batch.

Without BATCHLINE_TRACES_URL each wrapper returns what it was given, so a request pays nothing.
"""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, TypeVar, cast

from django.conf import settings

from batchline.core.errors import BatchlineError
from batchline.store.queue.settlements import Work

F = TypeVar("F", bound=Callable[..., Any])

ON = bool(settings.BATCHLINE_TRACES_URL)
if ON:
    if not find_spec("opentelemetry") or not find_spec("opentelemetry.exporter"):
        raise BatchlineError(
            'needs the otel extra: uv pip install ".[otel]"', "BATCHLINE_TRACES_URL"
        )
    from inference.observability.tracing import spans


def grpc(method: F) -> F:
    """Wrap a gRPC method so that each call has a span, under the caller's `traceparent`."""
    return cast(F, spans.grpc(method)) if ON else method


def queued(method: F) -> F:
    """Wrap a method of the serving context so that each submission that it queues has a span."""
    return cast(F, spans.queued(method)) if ON else method


def pass_over() -> None:
    """Say that the current task serves requests that were not sampled, and must start no trace."""
    if ON:
        spans.unsampled.set(True)


def ran(version: str, batch: Sequence[Work], started: float) -> None:
    """Add the spans of a batch that has just ended. Call this only if `ON`.

    `started` is on the monotonic clock.
    """
    spans.ran(version, batch, started)
