"""Implements `Client.predict`, which sends a table that is too long for one request in several."""

import secrets
from collections.abc import Awaitable, Callable, Sized
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from batchline.client.base_connection import BaseConnection
from batchline.client.frames import dense_rows, is_array, is_frame, is_sparse, rows_of
from batchline.client.mapping import run_parts
from batchline.client.results import Results
from batchline.client.sizing import AdaptiveSize, RequestSize
from batchline.core.errors import BadRequest, TooLarge

# Sends one request, given its ref, its routing key and its inputs.
Send = Callable[[str, str | None, Any], Awaitable[Results]]

# The next request is prepared and checked while the model runs.
_IN_FLIGHT = 2
# A frame with more rows goes in several requests.
_ROWS_SENT_WHOLE = 1024


async def predict_all(
    connection: BaseConnection,
    send: Send,
    ref: str,
    inputs: Any,
    routing_key: str | None,
    timeout_ms: int | None,
) -> Results:
    """Return a result for each item, all from one version."""
    in_parts = partial(_in_parts, connection, send, ref, routing_key, AdaptiveSize(timeout_ms))
    if is_sparse(inputs) and inputs.shape[0]:
        return await in_parts(dense_rows(inputs))
    if is_frame(inputs) and len(inputs) > _ROWS_SENT_WHOLE:
        results = await in_parts(inputs)
    else:
        try:
            results = await send(ref, routing_key, inputs)
        except TooLarge:
            if not await _holds_items(send, ref, inputs, routing_key):
                raise
            results = await in_parts(inputs)
    indexed = hasattr(inputs, "iloc") and isinstance(inputs, Sized) and len(inputs) == len(results)
    return replace(results, _index=getattr(inputs, "index", None)) if indexed else results


async def _holds_items(send: Send, ref: str, inputs: Any, routing_key: str | None) -> bool:
    """Return whether the inputs are several items. Of an array, only the server can tell."""
    if is_array(inputs):
        return len(inputs) > 2 and len(await send(ref, routing_key, rows_of(inputs, 0, 2))) == 2
    return (is_frame(inputs) or isinstance(inputs, list | tuple)) and len(inputs) > 1


async def _in_parts(
    connection: BaseConnection,
    send: Send,
    ref: str,
    routing_key: str | None,
    size: RequestSize,
    rows: Any,
) -> Results:
    # One routing key keeps the requests on one side of a canary.
    routing_key = routing_key or secrets.token_hex(8)
    leading: list[Results] = []

    async def predict(part: Any) -> Results:
        try:
            results = await send(ref, routing_key, part)
            if not leading:
                leading.append(results)
            if results.version == leading[0].version:
                return results
        except BadRequest:
            if not leading:
                raise
        # The alias has moved since the first request, perhaps to a version with other inputs.
        return await send(f"{leading[0].model}@{leading[0].version}", None, part)

    async with aclosing(run_parts(connection, predict, rows, size, _IN_FLIGHT)) as parts:
        every = [result async for part in parts for result in part]
    if not leading:
        raise TooLarge(f"each item is too large even alone: {every[0].error}")
    return replace(leading[0], _results=every)
