"""Defines batchline's exceptions. Each has a stable code, and knows nothing of HTTP."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from typing_extensions import Self


class BatchlineError(Exception):
    """The base of every error that batchline raises. `path` names the place, if there is one."""

    code: ClassVar[str] = "internal"
    _by_code: ClassVar[dict[str, type["BatchlineError"]]] = {}

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message, path)
        self.message = message
        self.path = path

    def __init_subclass__(cls) -> None:
        if "code" in vars(cls):
            BatchlineError._by_code[cls.code] = cls

    def bare(self) -> "Self":
        """Return a copy with no traceback or cause, which would keep tensors in memory."""
        error = type(self)(self.message, self.path)
        vars(error).update(vars(self))
        return error

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


def error_from_code(code: str, message: str, path: str | None = None) -> BatchlineError:
    """Rebuild an error that travelled as its code."""
    return BatchlineError._by_code.get(code, BatchlineError)(message, path)


class ItemError(BatchlineError):
    """An error that is the result of one item. The other items are not affected."""


class InvalidInput(ItemError):
    """An item does not fit the signature, or the translator or the model refused it."""

    code = "invalid_input"


class ModelError(ItemError):
    """The model or its translator raised an exception on an item, or could not be loaded."""

    code = "model_error"


class InvalidOutput(ItemError):
    """The model's outputs for an item do not fit the signature, or cannot be used."""

    code = "invalid_output"


class WorkerCrashed(ItemError):
    """The worker died or hung while it ran an item."""

    code = "worker_crashed"


class NoOutput(ItemError):
    """No branch of a pipeline answered the item."""

    code = "no_output"


class DeadlineExceeded(ItemError):
    """An item's deadline passed before it had a result."""

    code = "deadline_exceeded"


class Cancelled(ItemError):
    """An item was cancelled before it had a result."""

    code = "cancelled"


class BadRequest(BatchlineError):
    """The request as a whole is malformed."""

    code = "bad_request"


class InvalidConfig(BadRequest):
    """A version's config or files cannot be used."""


class Unauthenticated(BatchlineError):
    """The request has no valid API key."""

    code = "unauthenticated"


class Forbidden(BatchlineError):
    """The API key, or the server's settings, do not allow this."""

    code = "forbidden"


class NotFound(BatchlineError):
    """The model, version, request or other thing that was named does not exist."""

    code = "not_found"


class Conflict(BatchlineError):
    """The present state of something, such as a version or an alias, does not allow this."""

    code = "conflict"


class TooLarge(BatchlineError):
    """A request or a file is over a limit of size."""

    code = "too_large"


class RetryLater(BatchlineError):
    """The same request may succeed after `retry_after` seconds."""

    def __init__(self, message: str, path: str | None = None, retry_after: int = 1) -> None:
        super().__init__(message, path)
        self.retry_after = retry_after


class RateLimited(RetryLater):
    """The API key is over a limit, such as its requests per second."""

    code = "rate_limited"


class Unavailable(RetryLater):
    """The server, or something that it needs, cannot do this at present."""

    code = "unavailable"


class Overloaded(Unavailable):
    """The version's own queue is full, and nothing else is wrong."""


def encodable(text: str) -> str:
    """Replace each half of a surrogate pair, which UTF-8 cannot hold, with a question mark."""
    return text.encode(errors="replace").decode()


def printable(value: object, length: int) -> str:
    """Return the start of any value as text that can be stored and sent, even if `str` fails."""
    try:
        return encodable(str(value)[:length])
    except Exception:
        return f"<{type(value).__name__} that cannot be shown>"


def summarize(error: BaseException, length: int = 1000) -> str:
    """Return an exception's class and message, in at most `length` characters."""
    return f"{type(error).__name__}: {printable(error, length)}"[:length]
