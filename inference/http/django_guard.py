"""Limits a request before Django's handler gets it.

Django would store a body of any size, in memory or on disk, before it checked who sent it.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.auth import get_user
from django.db import connection
from django.http import HttpRequest
from django.http.cookie import parse_cookie

from batchline.core.errors import TooLarge, Unavailable
from batchline.core.system.reservations import UNRESERVED_BYTES, reserved
from inference.http.routes import LIMITS, Receive, Request, Scope, Send, bearer, native_error
from inference.serving.auth import cached_caller
from registry.api.errors import as_batchline_error
from registry.models import ApiKey

Application = Callable[[Scope, Receive, Send], Awaitable[None]]

_API_UPLOADS = re.compile(r"/api/v1/models/[^/]+/(versions|optimizations)/?")
_LABELLED = re.compile(r"/api/v1/models/[^/]+/(evaluations|datasets)/?")
_JOB_UPLOADS = re.compile(r"/api/v1/(jobs|models/[^/]+/feedback/file)/?")
# Enough for the log-in form, which is all that an anonymous caller may send.
_ANONYMOUS_BYTES = 2**16
# Django gives each request a thread, and most a connection to the database.
_MAX_REQUESTS = 256
_TRIES_A_SECOND = 10

_slots = asyncio.Semaphore(_MAX_REQUESTS)


async def guard(django: Application, scope: Scope, receive: Receive, send: Send) -> None:
    """Pass a request to Django, within limits.

    It checks the key of an API call, caps the body according to who sends it, reserves memory for
    the body, and caps the number of requests that Django works on at once.
    """
    request = Request(scope, receive, {})
    size = int(request.header(b"content-length") or 0)
    received, has_slot, replying = 0, False, False

    def check(size: int) -> None:
        if size > limit:
            raise TooLarge(f"the body is larger than {limit} bytes ({setting})")
        if size > UNRESERVED_BYTES:
            # Django keeps the rest of an upload on disk.
            in_memory = settings.FILE_UPLOAD_MAX_MEMORY_SIZE if upload else LIMITS.max_body_bytes
            reserved().admit(min(size, in_memory))

    async def capped_receive() -> MutableMapping[str, Any]:
        nonlocal received, has_slot
        message = await receive()
        if message["type"] == "http.request":
            received += len(message.get("body", b""))
            check(received)
            if not message.get("more_body"):
                # A form's fields are read into memory, and any part of an upload may be one.
                await _wait_for_memory(min(received, LIMITS.max_body_bytes) if upload else 0)
                if _slots.locked():
                    raise Unavailable(f"the server is busy with {_MAX_REQUESTS} such requests")
                has_slot = await _slots.acquire()
        return message

    async def send_and_release(message: MutableMapping[str, Any]) -> None:
        nonlocal replying
        # The caller decides how long a reply takes to read, so that must not occupy a slot.
        if has_slot and not replying:
            replying = True
            _slots.release()
        await send(message)

    try:
        limit, setting = await _limit(request, size)
        upload = request.header(b"content-type").startswith("multipart/")
        check(size)
    except Exception as error:
        await native_error(as_batchline_error(error)).send(send)
        return
    try:
        await django(scope, capped_receive, send_and_release)
    except Exception as error:
        # Until then, Django is only reading the body, and perhaps writing it to a full disk.
        if has_slot:
            raise
        await native_error(as_batchline_error(error)).send(send)
    finally:
        if has_slot and not replying:
            _slots.release()


async def _wait_for_memory(size: int) -> None:
    """Reserve `size` bytes, retrying for a while if memory is short.

    An upload that is already on disk costs little to keep, and much to send again.
    """
    for _ in range(settings.BATCHLINE_SILENCE_SECONDS * _TRIES_A_SECOND):
        with suppress(Unavailable):
            return reserved().expect(size)
        await asyncio.sleep(1 / _TRIES_A_SECOND)
    return reserved().expect(size)


async def _limit(request: Request, size: int) -> tuple[int, str]:
    """Return the largest body that this caller may send here, and the hint for the refusal."""
    upload = settings.BATCHLINE_MAX_UPLOAD_BYTES, "BATCHLINE_MAX_UPLOAD_BYTES"
    ordinary = LIMITS.max_body_bytes, "BATCHLINE_MAX_BODY_BYTES"
    path = request.scope["path"]
    if path.startswith("/api/v1/"):
        caller = await cached_caller(await bearer(request))
        is_labelled = caller.scope == ApiKey.Scope.MANAGE and _LABELLED.fullmatch(path)
        if is_labelled or _JOB_UPLOADS.fullmatch(path):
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
