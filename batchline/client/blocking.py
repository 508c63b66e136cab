"""Turns coroutines into ordinary calls, so that the client's logic is written only once.

Over a blocking connection no `await` ever suspends, so a coroutine runs to its end in one step, on
the caller's thread and with no event loop.
"""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as ended:
        result: T = ended.value
        return result
    coroutine.close()
    raise TypeError("this needs an event loop; use AsyncClient")


def finish_each(values: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Yield the values of an async generator that never suspends, and close it afterwards."""
    try:
        while True:
            yield finish(anext(values))
    except StopAsyncIteration:
        return
    finally:
        finish(values.aclose())


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Wrap an async method as a blocking one.

    The class that gets it must have `_async`: an instance of the async class, on a blocking
    connection.
    """

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._async, *args, **kwargs))

    return call


def blocking_iterator(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    """Wrap an async generator method as an ordinary generator, as `blocking` wraps a method."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        yield from finish_each(method(self._async, *args, **kwargs))

    return call
