"""Checks a stored request's callback URL, and calls it back when the request has ended."""

from django.db import transaction

from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.names import parse_ref
from batchline.store.results import callbacks
from registry import deliveries
from registry.redis_client import ask_each, redis_at


def check_callback(url: str, stored: bool) -> None:
    """Raise unless the request is a stored one and the server may call this URL."""
    if not stored:
        raise BadRequest("only a stored request has a callback; use /requests", "callback_url")
    try:
        deliveries.check_callback_url(url)
    except BatchlineError as error:
        raise type(error)(error.message, "callback_url") from None


def tell_ended() -> bool:
    """Queue a callback delivery for each request that has ended. Return False if none has.

    The request's id names its delivery, so doing this twice for one request makes one delivery.
    """
    told = False
    for url, ended in ask_each(callbacks.take_ended).items():
        if ended and not isinstance(ended, Exception):
            _tell(ended)
            callbacks.forget(redis_at(url), [request.id for request in ended])
            told = True
    return told


def _tell(ended: list[callbacks.Ended]) -> None:
    with transaction.atomic():
        for request in ended:
            model, number = parse_ref(request.version)
            data = {
                "id": request.id,
                "model": model,
                "version": number,
                "status": "done",
                "items": request.items,
                "errors": request.errors.total(),
                "error_counts": dict(request.errors),
            }
            subject = f"request {request.id}"
            deliveries.send(request.url, "request.done", data, subject, uid=request.id)
