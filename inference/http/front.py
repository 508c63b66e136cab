"""What stands before Django's handler, which would spool any body whole before any check."""

import re
from collections.abc import Awaitable, Callable, MutableMapping
from importlib import import_module
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.auth import get_user
from django.db import connection
from django.http import HttpRequest
from django.http.cookie import parse_cookie

from batchline.core.errors import TooLarge
from inference.access import cached_caller
from inference.http.edge import LIMITS, Receive, Request, Scope, Send, bearer, native_error
from registry.api.errors import as_batchline_error
from registry.models import ApiKey

Application = Callable[[Scope, Receive, Send], Awaitable[None]]

_API_UPLOADS = re.compile(r"/api/v1/models/[^/]+/versions/?")
# Room for the log-in form, which is all that a stranger may send.
_ANONYMOUS_BYTES = 2**16


async def guard(django: Application, scope: Scope, receive: Receive, send: Send) -> None:
    """Check the key of an API call, and cap the body by who sends it."""
    request = Request(scope, receive, {})
    size = int(request.header(b"content-length") or 0)
    received = 0

    async def capped() -> MutableMapping[str, Any]:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise _Overflow
        return message

    try:
        limit, setting = await _limit(request, size)
    except Exception as error:
        await native_error(as_batchline_error(error)).send(send)
        return
    try:
        if size > limit:
            raise _Overflow
        await django(scope, capped, send)
    except _Overflow:
        await native_error(TooLarge(f"the body is larger than {limit} bytes ({setting})")).send(
            send
        )


class _Overflow(Exception):
    pass


async def _limit(request: Request, size: int) -> tuple[int, str]:
    upload = settings.BATCHLINE_MAX_UPLOAD_BYTES, "BATCHLINE_MAX_UPLOAD_BYTES"
    ordinary = LIMITS.max_body_bytes, "BATCHLINE_MAX_BODY_BYTES"
    path = request.scope["path"]
    if path.startswith("/api/v1/"):
        caller = await cached_caller(await bearer(request))
        if path.rstrip("/") == "/api/v1/jobs":
            return settings.BATCHLINE_MAX_JOB_BYTES, "BATCHLINE_MAX_JOB_BYTES"
        uploads = caller.scope == ApiKey.Scope.MANAGE and _API_UPLOADS.fullmatch(path)
        return upload if uploads else ordinary
    small = size <= _ANONYMOUS_BYTES and not request.header(b"transfer-encoding")
    if small or not await _is_staff(request.header(b"cookie")):
        return _ANONYMOUS_BYTES, "log in to send more"
    return upload if request.header(b"content-type").startswith("multipart/") else ordinary


@sync_to_async(thread_sensitive=False)
def _is_staff(cookie: str) -> bool:
    request = HttpRequest()
    session_key = parse_cookie(cookie).get(settings.SESSION_COOKIE_NAME)
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(session_key)
    try:
        return bool(get_user(request).is_staff)
    finally:
        connection.close()
