"""Exports batchline's public names.

Each is imported on first use, and none starts Django or Celery.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchline.client.clients import AsyncClient, Client
    from batchline.client.results import Result, Results
    from batchline.client.streaming import Token
    from batchline.core.config.options import Options
    from batchline.core.data.parameters import ParameterSpec
    from batchline.core.data.signature import Signature, TensorSpec
    from batchline.core.errors import (
        BadRequest,
        BatchlineError,
        Cancelled,
        Conflict,
        DeadlineExceeded,
        Forbidden,
        InvalidInput,
        InvalidOutput,
        ItemError,
        ModelError,
        NoOutput,
        NotFound,
        RateLimited,
        TooLarge,
        Unauthenticated,
        Unavailable,
        WorkerCrashed,
    )
    from batchline.core.interfaces.runtime import Runtime
    from batchline.core.interfaces.translator import Item, Translator

__all__ = [
    "AsyncClient",
    "BadRequest",
    "BatchlineError",
    "Cancelled",
    "Client",
    "Conflict",
    "DeadlineExceeded",
    "Forbidden",
    "InvalidInput",
    "InvalidOutput",
    "Item",
    "ItemError",
    "ModelError",
    "NoOutput",
    "NotFound",
    "Options",
    "ParameterSpec",
    "RateLimited",
    "Result",
    "Results",
    "Runtime",
    "Signature",
    "TensorSpec",
    "Token",
    "TooLarge",
    "Translator",
    "Unauthenticated",
    "Unavailable",
    "WorkerCrashed",
]

# The errors need no entry.
_MODULES = {
    "AsyncClient": "client.clients",
    "Client": "client.clients",
    "Item": "core.interfaces.translator",
    "Options": "core.config.options",
    "ParameterSpec": "core.data.parameters",
    "Result": "client.results",
    "Results": "client.results",
    "Runtime": "core.interfaces.runtime",
    "Signature": "core.data.signature",
    "TensorSpec": "core.data.signature",
    "Token": "client.streaming",
    "Translator": "core.interfaces.translator",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'batchline' has no attribute {name!r}")
    return getattr(import_module(f"batchline.{_MODULES.get(name, 'core.errors')}"), name)
