"""What a route takes and gives, declared on its handler. The API's schema is made from these."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Generic, NamedTuple, TypedDict, TypeVar

from msgspec import Meta

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Any])

File = Annotated[str, Meta(extra_json_schema={"format": "binary"})]


class Page(TypedDict, Generic[T]):
    """Part of a list. `limit` and `offset` in the query choose which."""

    count: int
    next: str | None
    previous: str | None
    results: list[T]


class Contract(NamedTuple):
    replies: Mapping[int, Any]
    body: Any
    form: Any
    query: Mapping[str, Any]


def declare(
    reply: Any, *, body: Any = None, form: Any = None, query: Mapping[str, Any] | None = None
) -> Callable[[Handler], Handler]:
    """Types are any that msgspec knows. The handler's docstring is the route's description.

    `reply` is the type of a 200, or a dict from each status of success to its type; None is no
    body, and `File` a body that is not JSON. `body` is JSON, and `form` a multipart form.
    """
    replies = reply if isinstance(reply, dict) else {200: reply}

    def attach(handler: Handler) -> Handler:
        vars(handler)["contract"] = Contract(replies, body, form, query or {})
        return handler

    return attach
