"""What an exception from a model or a translator becomes."""

import logging

from batchline.core.errors import ItemError, ModelError, encodable
from batchline.core.versions import Version
from workers.devices import poisons_device

logger = logging.getLogger(__name__)


class BrokenProcess(BaseException):
    """This process can no longer be trusted to run models, and must be replaced."""


def as_result(error: Exception, version: Version, log: bool = True) -> ItemError:
    """An item's error, holding no traceback and so no tensors. Raises BrokenProcess."""
    message = encodable(f"{type(error).__name__}: {error}"[:1000])
    if poisons_device(error):
        raise BrokenProcess(f"{version} broke the device: {message}") from error
    if isinstance(error, ItemError):
        return error.bare()
    if log:
        logger.warning("%s raised on an item", version, exc_info=error)
    return ModelError(message)
