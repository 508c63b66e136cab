"""OpenTelemetry traces from a request to its batch.

Without BATCHLINE_TRACES_URL each wrapper here returns what it was given, so a request pays nothing.
"""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, TypeVar, cast

from django.conf import settings

from batchline.core.errors import BatchlineError

F = TypeVar("F", bound=Callable[..., Any])

ON = bool(settings.BATCHLINE_TRACES_URL)
if ON:
    if not find_spec("opentelemetry") or not find_spec("opentelemetry.exporter"):
        raise BatchlineError(
            'needs the otel extra: uv pip install ".[otel]"', "BATCHLINE_TRACES_URL"
        )
    from inference.observability.tracing import spans


def grpc(method: F) -> F:
    """The same for a gRPC method."""
    return cast(F, spans.grpc(method)) if ON else method


def queued(method: F) -> F:
    """For a method of the hub that queues a submission."""
    return cast(F, spans.queued(method)) if ON else method


def ran(version: str, queued_at: Mapping[str, float], started: float, size: int) -> None:
    """Call only if `ON`: a batch has just ended. It held these requests; times are monotonic."""
    spans.ran(version, queued_at, started, size)
