"""Implements `Client.predict`, which sends a table that is too long for one request in several."""

import secrets
from collections.abc import Awaitable, Callable, Sized
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from batchline.client.base_connection import BaseConnection
from batchline.client.frames import is_array, is_frame, rows_of
from batchline.client.mapping import run_parts
from batchline.client.results import Results
from batchline.client.sizing import FIRST_ITEMS, AdaptiveSize
from batchline.core.errors import TooLarge

# Sends one request, given its ref, its routing key and its inputs.
Send = Callable[[str, str | None, Any], Awaitable[Results]]

# The next request is prepared and checked while the model runs.
_IN_FLIGHT = 2


async def predict_all(
    connection: BaseConnection, send: Send, ref: str, inputs: Any, routing_key: str | None
) -> Results:
    """Return a result for each item, all from one version."""
    if is_frame(inputs) and len(inputs) > FIRST_ITEMS:
        results = await _in_parts(connection, send, ref, inputs, routing_key)
    else:
        try:
            results = await send(ref, routing_key, inputs)
        except TooLarge:
            if not await _holds_items(send, ref, inputs, routing_key):
                raise
            results = await _in_parts(connection, send, ref, inputs, routing_key)
    indexed = hasattr(inputs, "iloc") and isinstance(inputs, Sized) and len(inputs) == len(results)
    return replace(results, _index=getattr(inputs, "index", None)) if indexed else results


async def _holds_items(send: Send, ref: str, inputs: Any, routing_key: str | None) -> bool:
    """Return whether the inputs are several items. Of an array, only the server can tell."""
    if is_array(inputs):
        return len(inputs) > 2 and len(await send(ref, routing_key, rows_of(inputs, 0, 2))) == 2
    return (is_frame(inputs) or isinstance(inputs, list | tuple)) and len(inputs) > 1


async def _in_parts(
    connection: BaseConnection, send: Send, ref: str, rows: Any, routing_key: str | None
) -> Results:
    # One routing key keeps the requests on one side of a canary.
    routing_key = routing_key or secrets.token_hex(8)
    leading: list[Results] = []

    async def predict(part: Any) -> Results:
        results = await send(ref, routing_key, part)
        if not leading:
            leading.append(results)
        if results.version == (first := leading[0]).version:
            return results
        # The alias has moved since the first request.
        return await send(f"{first.model}@{first.version}", None, part)

    size = AdaptiveSize(FIRST_ITEMS)
    async with aclosing(run_parts(connection, predict, rows, size, _IN_FLIGHT)) as parts:
        every = [result async for part in parts for result in part]
    if not leading:
        raise TooLarge(f"each item is too large even alone: {every[0].error}")
    return replace(leading[0], _results=every)
