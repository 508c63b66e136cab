"""Does what every gRPC call needs: checks its key, and turns a failure into a status."""

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeAlias

import grpc

from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.releases.policies import ROUTING_HEADER
from batchline.core.request_ids import REQUEST_ID_HEADER, begin_request
from batchline.core.system.reservations import UNRESERVED_BYTES, Reservation
from inference.http.routes import MEMORY
from inference.protocols.exchange import text_of
from inference.protocols.v2.grpc.arrivals import arrivals
from inference.serving.auth import authenticate
from registry.api.errors import as_batchline_error
from registry.auth.keys import bearer_token

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
# From the caller's key, the request's bytes and the call, to a response message.
Method = Callable[[str, bytes, Context], Awaitable[Any]]

_CODES = {
    "bad_request": grpc.StatusCode.INVALID_ARGUMENT,
    "invalid_input": grpc.StatusCode.INVALID_ARGUMENT,
    "unauthenticated": grpc.StatusCode.UNAUTHENTICATED,
    "forbidden": grpc.StatusCode.PERMISSION_DENIED,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "conflict": grpc.StatusCode.FAILED_PRECONDITION,
    "no_output": grpc.StatusCode.FAILED_PRECONDITION,
    "cancelled": grpc.StatusCode.CANCELLED,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "rate_limited": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "deadline_exceeded": grpc.StatusCode.DEADLINE_EXCEEDED,
}
# A status travels escaped in a header, and clients drop headers above 8 kB.
_MAX_STATUS_BYTES = 2000
_REQUEST_ID = REQUEST_ID_HEADER.lower()


async def key_of(context: Context) -> str:
    """Return the call's bearer token, or raise if it is not a valid key."""
    metadata: Any = context.invocation_metadata()
    token = bearer_token(next((value for name, value in metadata if name == "authorization"), ""))
    await authenticate(token)
    return token


def routing_key_of(context: Context) -> str:
    """Return the caller's routing key, which keeps it on one side of a traffic split."""
    metadata: Any = context.invocation_metadata()
    return next((value for name, value in metadata if name == ROUTING_HEADER), "")


async def fail(context: Context, error: Exception) -> NoReturn:
    """End the call with the error's status."""
    known: BatchlineError = as_batchline_error(error)
    text = text_of(known).encode()[:_MAX_STATUS_BYTES].decode(errors="ignore")
    await context.abort(_CODES.get(known.code, grpc.StatusCode.INTERNAL), text)
    raise AssertionError("abort always raises")


def unary(method: Method, public: bool = False) -> Any:
    """Wrap a method as a gRPC handler that checks the key, reserves memory and maps errors.

    The call is served as a stream of one request, so that the key is checked before the message is
    read. A `public` method needs no key.
    """

    async def serve(context: Context) -> Any:
        token = "" if public else await key_of(context)
        with Reservation(MEMORY) as reservation:
            data = await arrivals().read(context)
            if data is None:
                raise BadRequest("the call ended without a request")
            reservation.admit(len(data))
            reply = (await method(token, data, context)).SerializeToString()
            if len(reply) > UNRESERVED_BYTES:
                reservation.keep_only(len(reply))
                unsent = Reservation(MEMORY)
                unsent.hold(len(reply))
                context.add_done_callback(lambda _: unsent.release())
            return reply

    async def handler(_: object, context: Context) -> Any:
        context.set_trailing_metadata([(_REQUEST_ID, begin_request())])
        try:
            return await serve(context)
        except Exception as error:
            # gRPC keeps a failure in a cycle, and its traceback would keep the message with it.
            known = as_batchline_error(error).bare()
        await fail(context, known)

    return grpc.stream_unary_rpc_method_handler(handler)
