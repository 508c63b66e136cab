"""Turns any exception into the native API's error reply."""

import logging
from typing import Any

from django.core.exceptions import RequestDataTooBig, TooManyFieldsSent, TooManyFilesSent
from django.db import InterfaceError, OperationalError
from rest_framework import exceptions
from rest_framework.response import Response

from batchline.codecs.native.errors import STATUS, error_body, error_headers
from batchline.core.errors import BadRequest, BatchlineError, NotFound, TooLarge, Unavailable
from batchline.core.request_ids import request_id
from batchline.core.system.disk import DISK_FULL, DiskFull, is_disk_full
from batchline.store.connection import REDIS_ERRORS, unavailable

logger = logging.getLogger(__name__)


def as_batchline_error(error: Exception) -> BatchlineError:
    """Return the error as the caller may see it.

    An unexpected exception is logged under the request's id, and the caller gets only that id.
    """
    if is_disk_full(error) and not isinstance(error, DiskFull):
        logger.warning("a write failed: %s", error)
        return DiskFull(DISK_FULL)
    if isinstance(error, BatchlineError):
        return error
    if isinstance(error, RequestDataTooBig | TooManyFieldsSent | TooManyFilesSent):
        return TooLarge(str(error))
    if isinstance(error, exceptions.APIException):
        kind = NotFound if error.status_code == 404 else BadRequest
        return kind(*_first_problem(error.detail))
    if isinstance(error, OperationalError | InterfaceError):
        logger.warning("the database failed: %s", error)
        return Unavailable("the database cannot be reached")
    if isinstance(error, REDIS_ERRORS[0]):
        logger.warning("Redis failed: %s", error)
        return unavailable(error)
    id = request_id()
    logger.error("unexpected error", exc_info=error, extra={"request_id": id})
    return BatchlineError(f"an unexpected error; the server's log has it under {id}")


def handle_exception(error: Exception, context: dict[str, Any]) -> Response:
    """Return the reply to an exception that a DRF view raised."""
    known = as_batchline_error(error)
    status = error.status_code if isinstance(error, exceptions.APIException) else STATUS[known.code]
    return Response(error_body(known), status=status, headers=error_headers(known))


def _first_problem(detail: Any, path: str | None = None) -> tuple[str, str | None]:
    """Return the first message in DRF's nested errors, and the path of its field."""
    if isinstance(detail, dict):
        field, inner = next(iter(detail.items()))
        named = field if path is None else f"{path}.{field}"
        return _first_problem(inner, path if field == "non_field_errors" else str(named))
    return _first_problem(detail[0], path) if isinstance(detail, list) else (str(detail), path)
