"""Turns an exception from a model or a translator into an item's error."""

import logging

from batchline.core.errors import (
    DeadlineExceeded,
    InvalidInput,
    InvalidOutput,
    ItemError,
    ModelError,
    NoOutput,
    WorkerCrashed,
    printable,
    summarize,
)
from batchline.core.versions import Version
from workers.execution.devices import poisons_device

logger = logging.getLogger(__name__)

# The errors that keep their code. A web process takes `cancelled` to mean that nothing ran.
_KEPT = (InvalidInput, InvalidOutput, ModelError, DeadlineExceeded, NoOutput, WorkerCrashed)


class BrokenProcess(BaseException):
    """An error after which this process cannot be trusted to run models, and must be replaced."""


def as_result(error: Exception, version: Version, log: bool = True) -> ItemError:
    """Turn an exception into an item's error, of bounded size.

    The result holds no traceback, and so no tensors. Raise BrokenProcess instead if the exception
    has broken the GPU's context.
    """
    if poisons_device(error):
        raise BrokenProcess(f"{version} broke the device: {summarize(error)}") from error
    for kind in _KEPT:
        if isinstance(error, kind):
            # A subclass of the user's may never have called our `__init__`.
            message, path = getattr(error, "message", error.args), getattr(error, "path", None)
            return kind(printable(message, 1000), None if path is None else printable(path, 256))
    if log:
        logger.warning("%s raised on an item", version, exc_info=error, extra={"uid": version.uid})
    return ModelError(summarize(error))
