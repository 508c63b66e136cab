"""The one exception tree. Each class has a stable code and knows nothing of HTTP."""

from typing import ClassVar, Self


class BatchlineError(Exception):
    """Base of every error that batchline raises. `path` names the place, where there is one."""

    code: ClassVar[str] = "internal"
    _by_code: ClassVar[dict[str, type["BatchlineError"]]] = {}

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message, path)
        self.message = message
        self.path = path

    def __init_subclass__(cls) -> None:
        if "code" in vars(cls):
            BatchlineError._by_code[cls.code] = cls

    def bare(self) -> Self:
        """A copy to keep. The original's traceback and cause hold frames, and with them tensors."""
        error = type(self)(self.message, self.path)
        vars(error).update(vars(self))
        return error

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


def error_from_code(code: str, message: str, path: str | None = None) -> BatchlineError:
    """Rebuild an error that travelled as its code."""
    return BatchlineError._by_code.get(code, BatchlineError)(message, path)


class ItemError(BatchlineError):
    """One item's result is an error; its neighbours are untouched."""


class InvalidInput(ItemError):
    code = "invalid_input"


class ModelError(ItemError):
    code = "model_error"


class InvalidOutput(ItemError):
    code = "invalid_output"


class WorkerCrashed(ItemError):
    code = "worker_crashed"


class NoOutput(ItemError):
    """No branch of a pipeline answered the item."""

    code = "no_output"


class DeadlineExceeded(ItemError):
    code = "deadline_exceeded"


class Cancelled(ItemError):
    code = "cancelled"


class BadRequest(BatchlineError):
    code = "bad_request"


class InvalidConfig(BadRequest):
    """A version's config or files cannot be used."""


class Unauthenticated(BatchlineError):
    code = "unauthenticated"


class Forbidden(BatchlineError):
    code = "forbidden"


class NotFound(BatchlineError):
    code = "not_found"


class Conflict(BatchlineError):
    code = "conflict"


class TooLarge(BatchlineError):
    code = "too_large"


class RetryLater(BatchlineError):
    """The same request may succeed after `retry_after` seconds."""

    def __init__(self, message: str, path: str | None = None, retry_after: int = 1) -> None:
        super().__init__(message, path)
        self.retry_after = retry_after


class RateLimited(RetryLater):
    code = "rate_limited"


class Unavailable(RetryLater):
    code = "unavailable"


class Overloaded(Unavailable):
    """The version's own queue is too long, and nothing else is amiss."""


def encodable(text: str) -> str:
    """`text` with a question mark for each half of a surrogate pair, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def printable(value: object, length: int) -> str:
    """The start of anything that a model raises, as text that can be stored and sent."""
    try:
        return encodable(str(value)[:length])
    except Exception:
        return f"<{type(value).__name__} that cannot be shown>"


def summarize(error: BaseException, length: int = 1000) -> str:
    """An exception's class and message, in at most `length` characters."""
    return f"{type(error).__name__}: {printable(error, length)}"[:length]
