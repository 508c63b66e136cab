"""Gives errors their HTTP status, body and headers in the native API."""

from batchline.core.errors import BatchlineError, RetryLater, Unauthenticated, encodable

STATUS = {
    "bad_request": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "cancelled": 409,
    "conflict": 409,
    "too_large": 413,
    "invalid_input": 422,
    "no_output": 422,
    "rate_limited": 429,
    "internal": 500,
    "invalid_output": 500,
    "model_error": 500,
    "worker_crashed": 500,
    "unavailable": 503,
    "deadline_exceeded": 504,
}


def error_fields(error: BatchlineError) -> dict[str, str]:
    """Return the value of `error` in an item's result."""
    path = {} if error.path is None else {"path": error.path}
    return {"code": error.code, **path, "message": error.message}


def error_body(error: BatchlineError) -> dict[str, dict[str, str]]:
    """Return the reply to a request that failed as a whole."""
    return {"error": {"code": error.code, "message": encodable(str(error))}}


def error_headers(error: BatchlineError) -> dict[str, str]:
    if isinstance(error, RetryLater):
        return {"Retry-After": str(error.retry_after)}
    return {"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthenticated) else {}
