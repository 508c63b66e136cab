"""Sends any number of items as a few requests at a time, for `Client.map` and large tables."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Mapping, Sized
from contextlib import ExitStack, aclosing
from itertools import islice
from typing import Any

from batchline.client.base_connection import BaseConnection
from batchline.client.frames import is_array, is_frame, rows_of
from batchline.client.inputs import as_item
from batchline.client.results import Result, Results
from batchline.client.sizing import RequestSize
from batchline.core.errors import BadRequest, TooLarge

Predict = Callable[[Any], Awaitable[Results]]

_LONGEST_ID = 256


async def map_items(
    connection: BaseConnection,
    predict: Predict,
    items: Any,
    size: RequestSize,
    concurrency: int,
    progress: bool | Callable[[int], object],
) -> AsyncGenerator[Result, None]:
    """Send the items in requests of `size`, and yield their results in order."""
    if min(size.items, concurrency) < 1:
        raise BadRequest("items_per_request and concurrency must be 1 or more")
    if isinstance(items, Mapping | str | bytes):
        raise BadRequest(f"expected an iterable of items, got one {type(items).__name__}")
    total = len(items) if isinstance(items, Sized) else None
    # Each row of an array is an item here, whatever the signature's rank.
    items = iter(items) if is_array(items) else items
    with ExitStack() as cleanup:
        if progress is True:
            from tqdm import tqdm

            progress = cleanup.enter_context(tqdm(total=total, unit="item")).update
        async with aclosing(run_parts(connection, predict, items, size, concurrency)) as parts:
            async for results in parts:
                if callable(progress):
                    progress(len(results))
                for result in results:
                    yield result


async def run_parts(
    connection: BaseConnection, predict: Predict, items: Any, size: RequestSize, concurrency: int
) -> AsyncGenerator[list[Result], None]:
    """Yield each request's results in order, with `concurrency` requests in flight."""
    in_flight: deque[Callable[[], Awaitable[list[Result]]]] = deque()
    first = 0
    with connection.together(concurrency) as start:
        async with aclosing(_parts(items, size)) as parts:
            while True:
                while (
                    len(in_flight) < concurrency and (part := await anext(parts, None)) is not None
                ):
                    in_flight.append(start(_run(predict, part, first, size)))
                    first += len(part)
                if not in_flight:
                    return
                yield await in_flight.popleft()()


async def _parts(items: Any, size: RequestSize) -> AsyncGenerator[Any, None]:
    if is_frame(items) or is_array(items):
        at = 0
        while at < len(items):
            yield (rows := rows_of(items, at, at + size.items))
            at += len(rows)
    elif isinstance(items, AsyncIterable):
        part = []
        async for item in items:
            part.append(_copied(item))
            if len(part) >= size.items:
                yield part
                part = []
        if part:
            yield part
    else:
        rest = map(_copied, items)
        while part := list(islice(rest, size.items)):
            yield part


def _copied(value: Any) -> dict[str, Any]:
    """Copy an item, since a generator may reuse one dict or one array for its next item."""
    item = as_item(value)
    inputs = {name: v.copy() if hasattr(v, "copy") else v for name, v in item["inputs"].items()}
    return item | {"inputs": inputs}


async def _run(predict: Predict, part: Any, first: int, size: RequestSize) -> list[Result]:
    """Send one request, halving it while the server finds it too large.

    `first` is the position of the part's first item. An item with no id gets its position as one.
    """
    ids = [str(at) for at in range(first, first + len(part))]
    sent = part
    if isinstance(part, list):
        ids = [str(item.get("id", id)) for id, item in zip(ids, part, strict=True)]
        sent = _with_usable_ids(part)
    try:
        results = await predict(sent)
    except TooLarge as error:
        if len(part) == 1:
            return [Result(ids[0], None, error.bare())]
        size.refused(len(part))
        half = len(part) // 2
        early = await _run(predict, rows_of(part, 0, half), first, size)
        return early + await _run(predict, rows_of(part, half, len(part)), first + half, size)
    size.answered(results, results._seconds)
    return [
        Result(id, r.version, r.error, r._outputs, r.request_id, r.id)
        for id, r in zip(ids, results, strict=True)
    ]


def _with_usable_ids(part: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the items with their ids as text, or with none if the server would refuse those.

    Otherwise an id that comes twice would fail only if both fell into one request.
    """
    ids = [str(item.get("id", at)) for at, item in enumerate(part)]
    if len({*ids}) == len(ids) and all(len(id) <= _LONGEST_ID and id.isprintable() for id in ids):
        pairs = zip(part, ids, strict=True)
        return [item | {"id": id} if "id" in item else item for item, id in pairs]
    return [{key: value for key, value in item.items() if key != "id"} for item in part]
