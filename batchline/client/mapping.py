"""Implements `Client.map`, which sends any number of items as a few requests at a time."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Mapping, Sized
from contextlib import ExitStack, aclosing
from dataclasses import replace
from itertools import islice
from typing import Any

from batchline.client.base_connection import BaseConnection
from batchline.client.inputs import as_item, is_table
from batchline.client.results import Result, Results
from batchline.core.errors import BadRequest, TooLarge

Predict = Callable[[Any], Awaitable[Results]]


async def map_items(
    connection: BaseConnection,
    predict: Predict,
    items: Any,
    size: int,
    concurrency: int,
    progress: bool | Callable[[int], object],
) -> AsyncGenerator[Result, None]:
    """Send the items in requests of `size`, and yield their results in order."""
    if min(size, concurrency) < 1:
        raise BadRequest("items_per_request and concurrency must be 1 or more")
    if isinstance(items, Mapping | str | bytes):
        raise BadRequest(f"expected an iterable of items, got one {type(items).__name__}")
    in_flight: deque[Callable[[], Awaitable[list[Result]]]] = deque()
    with connection.together(concurrency) as start, ExitStack() as cleanup:
        if progress is True:
            from tqdm import tqdm

            total = len(items) if isinstance(items, Sized) else None
            progress = cleanup.enter_context(tqdm(total=total, unit="item")).update
        first = 0
        async with aclosing(_parts(items, size)) as parts:
            while True:
                while (
                    len(in_flight) < concurrency and (part := await anext(parts, None)) is not None
                ):
                    in_flight.append(start(_run(predict, part, first)))
                    first += len(part)
                if not in_flight:
                    return
                results = await in_flight.popleft()()
                if callable(progress):
                    progress(len(results))
                for result in results:
                    yield result


async def _parts(items: Any, size: int) -> AsyncGenerator[Any, None]:
    if is_table(items):
        for at in range(0, len(items), size):
            yield items.iloc[at : at + size]
    elif isinstance(items, AsyncIterable):
        part = []
        async for item in items:
            part.append(_copied(item))
            if len(part) == size:
                yield part
                part = []
        if part:
            yield part
    else:
        rest = map(_copied, items)
        while part := list(islice(rest, size)):
            yield part


def _copied(value: Any) -> dict[str, Any]:
    """Copy an item, since a generator may reuse one dict or one array for its next item."""
    item = as_item(value)
    inputs = {name: v.copy() if hasattr(v, "copy") else v for name, v in item["inputs"].items()}
    return item | {"inputs": inputs}


async def _run(predict: Predict, part: Any, first: int) -> list[Result]:
    """Send one request, halving it while the server finds it too large.

    `first` is the position of the part's first item. An item with no id gets its position as one.
    """
    ids = [str(first + at) for at in range(len(part))]
    sent = part
    if not is_table(part):
        ids = [str(item.get("id", id)) for id, item in zip(ids, part, strict=True)]
        # Ids stay here, or one that comes twice would fail only if both fell into one request.
        sent = [{key: value for key, value in item.items() if key != "id"} for item in part]
    try:
        results = await predict(sent)
    except TooLarge as error:
        if len(part) == 1:
            return [Result(ids[0], None, error.bare())]
        half = len(part) // 2
        rows = part.iloc if is_table(part) else part
        early = await _run(predict, rows[:half], first)
        return early + await _run(predict, rows[half:], first + half)
    return [replace(result, id=id) for id, result in zip(ids, results, strict=True)]
