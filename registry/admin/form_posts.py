"""Wraps every admin view, so that a form that is sent twice acts once, and forms.js can send it."""

import hashlib
import json
import zlib
from base64 import urlsafe_b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from time import monotonic, sleep
from typing import Any

import msgspec
from django.conf import settings
from django.contrib import messages
from django.db import DatabaseError, IntegrityError, transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.response import SimpleTemplateResponse
from django.utils import timezone
from django.utils.crypto import salted_hmac

from registry.models import FormPost

View = Callable[..., HttpResponse]

KEPT = timedelta(hours=1)
WAIT_SECONDS = 60
# Each names one showing of a page: forms.js makes the first, and Django masks the second anew.
_PAGE_IDS = ("_page", "csrfmiddlewaretoken")


def once(view: View) -> View:
    """Give a post that repeats an earlier one from the same page the earlier one's reply."""

    @wraps(view)
    def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        secret = _secret_of(request)
        if secret is None:
            return view(request, *args, **kwargs)
        digest = hashlib.sha256(secret).hexdigest()
        deadline = monotonic() + WAIT_SECONDS
        while (claim := _claim(digest)) is None:
            earlier = FormPost.objects.filter(digest=digest).first()
            if earlier and earlier.reply is not None:
                packed = _cipher(secret).decrypt(bytes(earlier.reply))
                status, headers, body = msgspec.msgpack.decode(zlib.decompress(packed))
                return HttpResponse(body, status=status, headers=headers)
            if monotonic() > deadline:
                message = "This was sent before, and may still be under way or have been saved."
                return HttpResponse(message, "text/plain", status=409)
            sleep(0.2)
        reply = None
        try:
            response = view(request, *args, **kwargs)
            if isinstance(response, SimpleTemplateResponse):
                response.render()
            if response.status_code < 400 and not response.streaming:
                parts = (response.status_code, dict(response.items()), response.content)
                reply = _cipher(secret).encrypt(zlib.compress(msgspec.msgpack.encode(parts), 1))
            return response
        finally:
            with suppress(DatabaseError):
                rows = FormPost.objects.filter(pk=claim.pk)
                rows.delete() if reply is None else rows.update(reply=reply)

    return guarded


def for_script(view: View) -> View:
    """Tell forms.js of a redirect in JSON, since a script cannot see one without following it.

    If the view left error messages, they are given in its place, so that the form stays as it is.
    """

    @wraps(view)
    def answering(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        response = view(request, *args, **kwargs)
        if request.headers.get("X-Sent-By") != "forms.js" or "Location" not in response:
            return response
        left: Any = messages.get_messages(request)
        errors = [str(message) for message in left if message.level == messages.ERROR]
        left.used = bool(errors)
        if errors:
            return JsonResponse({"error": {"message": " ".join(errors)}}, status=422)
        return JsonResponse({"location": response["Location"]})

    return answering


def _secret_of(request: HttpRequest) -> bytes | None:
    """Derive a secret from all that was posted, which only the browser that sent it can repeat."""
    page = next(filter(None, map(request.POST.get, _PAGE_IDS)), None)
    # A script that sends the cookie's own token, as Try it does, sends the same from every page.
    if page in (None, request.COOKIES.get(settings.CSRF_COOKIE_NAME)):
        return None
    fields = [pair for pair in request.POST.lists() if pair[0] not in _PAGE_IDS]
    files = [(name, f.name, f.size) for name, sent in request.FILES.lists() for f in sent]
    posted = json.dumps([page, request.user.pk, request.get_full_path(), fields, files])
    return salted_hmac("batchline.form-posts", posted, algorithm="sha256").digest()


def _claim(digest: str) -> FormPost | None:
    """Record a post. Return None if the same one is recorded already."""
    try:
        FormPost.objects.filter(created_at__lt=timezone.now() - KEPT).delete()
        with transaction.atomic():
            return FormPost.objects.create(digest=digest)
    except IntegrityError:
        return None
    except DatabaseError:
        # On a full disk, the form that deletes unused files must still work.
        return FormPost(digest=digest)


def _cipher(secret: bytes) -> Any:
    # Imported here, since a process that serves no form would hold its megabytes for nothing.
    from cryptography.fernet import Fernet

    return Fernet(urlsafe_b64encode(secret))
