"""ModelStreamInfer: a stream's requests run together and are answered in order."""

import asyncio
from typing import Any

from batchline.codecs import oip_grpc
from batchline.codecs.oip_schema import SCHEMA
from batchline.core.errors import Unavailable
from inference.grpc.calls import Context, fail, key_of
from inference.grpc.service import answer
from inference.http.edge import LIMITS
from inference.protocols.exchange import text_of
from registry.api.errors import as_batchline_error

_MAX_OPEN_REQUESTS = 256


async def stream_infer(stopping: asyncio.Event, _: object, context: Context) -> None:
    """A failed request gets a message of its own, and the stream stays open.

    Once the server is stopping, what was read is answered and the stream ends as unavailable.
    """
    try:
        token = await key_of(context)
    except Exception as error:
        await fail(context, error)
    answers: asyncio.Queue[asyncio.Task[bytes]] = asyncio.Queue(_MAX_OPEN_REQUESTS)
    # Leaving the group by cancellation, as when the caller hangs up, cancels every open request.
    async with asyncio.TaskGroup() as group:
        writer = group.create_task(_write(answers, context))
        reader = group.create_task(_read(token, answers, group, context))
        stop = group.create_task(stopping.wait())
        await asyncio.wait([reader, stop], return_when=asyncio.FIRST_COMPLETED)
        cut_short = reader.cancel()
        stop.cancel()
        await answers.join()
        writer.cancel()
    if cut_short:
        await fail(context, Unavailable("the server is stopping; open a new stream"))


async def _read(
    token: str,
    answers: asyncio.Queue[asyncio.Task[bytes]],
    group: asyncio.TaskGroup,
    context: Context,
) -> None:
    held = 0
    while isinstance(data := await context.read(), bytes):
        held += len(data)
        await answers.put(group.create_task(_answer(token, data, context)))
        if held > LIMITS.max_body_bytes:
            # A stream holds about as much as one request may.
            await answers.join()
            held = 0


async def _write(answers: asyncio.Queue[asyncio.Task[bytes]], context: Context) -> None:
    while True:
        await context.write(await (await answers.get()))
        answers.task_done()


async def _answer(token: str, data: bytes, context: Context) -> bytes:
    message: Any = SCHEMA.ModelStreamInferResponse()
    try:
        call = oip_grpc.Call(data)
        message.infer_response.id = call.id
        message.infer_response.CopyFrom(await answer(token, call, context))
    except Exception as error:
        message.error_message = text_of(as_batchline_error(error))
    message.infer_response.parameters["triton_final_response"].bool_param = True
    return bytes(message.SerializeToString())
