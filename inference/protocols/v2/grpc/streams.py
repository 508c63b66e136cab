"""Implements ModelStreamInfer, whose requests run concurrently and are answered in order."""

import asyncio
from typing import Any

from batchline.codecs.oip import grpc
from batchline.codecs.oip.schema import SCHEMA
from batchline.core.errors import Unavailable
from batchline.core.request_ids import begin_request
from batchline.core.system.reservations import Reservation, reserved
from inference.http.routes import LIMITS, MEMORY
from inference.protocols.exchange import text_of
from inference.protocols.v2.grpc.arrivals import MESSAGE_SECONDS, arrivals
from inference.protocols.v2.grpc.calls import Context, fail, key_of
from inference.protocols.v2.grpc.service import answer
from registry.api.errors import as_batchline_error

_MAX_OPEN_REQUESTS = 256
_UNREAD = f"a response was not read within {MESSAGE_SECONDS} s (BATCHLINE_SILENCE_SECONDS)"


async def stream_infer(stopping: asyncio.Event, _: object, context: Context) -> None:
    """Answer the requests of one stream.

    A failed request gets an error message of its own, and the stream stays open. Once the server is
    stopping, the requests already read are answered and the stream ends as unavailable.
    """
    try:
        token = await key_of(context)
    except Exception as error:
        await fail(context, error)
    try:
        # Leaving the group early, as when the caller hangs up, cancels every open request.
        async with asyncio.TaskGroup() as group:
            reader = group.create_task(_read(token, group, context))
            stop = group.create_task(stopping.wait())
            await asyncio.wait([reader, stop], return_when=asyncio.FIRST_COMPLETED)
            ending = "the server is stopping; open a new stream" if reader.cancel() else ""
            stop.cancel()
    except* TimeoutError:
        ending = _UNREAD
    if ending:
        await fail(context, Unavailable(ending))


async def _read(token: str, group: asyncio.TaskGroup, context: Context) -> None:
    """Start a task for each message, and pause while too many or too large ones are open."""
    held, last, capacity = 0, None, asyncio.Semaphore(_MAX_OPEN_REQUESTS)
    while await capacity.acquire():
        if (data := await arrivals().read(context, may_rest=True)) is None:
            return
        held += len(data)
        last = group.create_task(_serve(token, data, context, last))
        last.add_done_callback(lambda _: capacity.release())
        del data
        if held > LIMITS.max_body_bytes:
            # A stream holds about as much as one request may.
            await asyncio.wait([last])
            held = 0


async def _serve(
    token: str, data: bytes, context: Context, earlier: asyncio.Task[None] | None
) -> None:
    """Run one request, and send its response after the earlier one's."""
    with Reservation(MEMORY) as reservation:
        response = await _answer(token, data, context)
        del data
        reservation.hold(len(response))
        if earlier:
            await earlier
        async with asyncio.timeout(MESSAGE_SECONDS):
            await context.write(response)


async def _answer(token: str, data: bytes, context: Context) -> bytes:
    message: Any = SCHEMA.ModelStreamInferResponse()
    id = begin_request()
    try:
        call = grpc.UnreadInferRequest(data)
        message.infer_response.id = call.id
        reserved().admit(len(data))
        message.infer_response.CopyFrom(await answer(token, call, context))
    except Exception as error:
        message.error_message = text_of(as_batchline_error(error))
    message.infer_response.parameters["triton_final_response"].bool_param = True
    message.infer_response.parameters["request_id"].string_param = id
    return bytes(message.SerializeToString())
