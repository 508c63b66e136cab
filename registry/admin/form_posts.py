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
from django.core.exceptions import PermissionDenied
from django.db import DatabaseError, IntegrityError, transaction
from django.db.models import Q
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.response import SimpleTemplateResponse
from django.utils import timezone
from django.utils.crypto import salted_hmac

from registry.models import FormPost

View = Callable[..., HttpResponse]

KEPT = timedelta(hours=1)
# Without forms.js, a repeat that comes later than a double click would is meant.
KEPT_WITHOUT_SCRIPT = timedelta(seconds=10)
WAIT_SECONDS = 60
# Each names one showing of a page: forms.js makes the first, and Django masks the second anew.
_PAGE_IDS = ("_page", "csrfmiddlewaretoken")
# A digest's first characters stand for the page.
_PAGE_CHARACTERS = 24


def once(view: View) -> View:
    """Give a post that repeats its page's last one the same reply, unless that one was refused."""

    @wraps(view)
    def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        page = next(filter(None, map(request.POST.get, _PAGE_IDS)), None)
        # The cookie's own token, which Try it sends, is the same on every page.
        if page is None or page == request.COOKIES.get(settings.CSRF_COOKIE_NAME):
            return view(request, *args, **kwargs)
        digest, secret = _fingerprint(request, page)
        kept = KEPT if "_page" in request.POST else KEPT_WITHOUT_SCRIPT
        deadline = monotonic() + WAIT_SECONDS
        while (claim := _claim(digest, kept)) is None:
            earlier = FormPost.objects.filter(digest=digest).first()
            if earlier and earlier.reply is not None:
                return _replay(request, _cipher(secret).decrypt(bytes(earlier.reply)))
            if monotonic() > deadline:
                message = "This was sent before, and may still be under way or have been saved."
                return HttpResponse(message, "text/plain", status=409)
            sleep(0.2)
        reply = None
        try:
            response = view(request, *args, **kwargs)
            if not (response.streaming or _is_refusal(request, response)):
                reply = _cipher(secret).encrypt(_record(request, response))
            return response
        finally:
            with suppress(DatabaseError):
                rows = FormPost.objects.filter(pk=claim.pk)
                rows.update(reply=reply, created_at=timezone.now()) if reply else rows.delete()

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
        if errors := _errors_left(request):
            messages.get_messages(request).used = True  # type: ignore[union-attr]
            return JsonResponse({"error": {"message": " ".join(errors)}}, status=422)
        return JsonResponse({"location": response["Location"]})

    return answering


def _errors_left(request: HttpRequest) -> list[str]:
    """Return the error messages that wait for the next page, which still gets them."""
    left: Any = messages.get_messages(request)
    errors = [str(message) for message in left if message.level == messages.ERROR]
    left.used = False
    return errors


def _is_refusal(request: HttpRequest, response: HttpResponse) -> bool:
    """Return whether the reply is an error, leads to one, or shows the form again."""
    if "Location" in response:
        return bool(_errors_left(request))
    context = getattr(response, "context_data", None) or {}
    return response.status_code >= 400 or "form" in context or "adminform" in context


def _fingerprint(request: HttpRequest, page: str) -> tuple[str, bytes]:
    """Return a post's digest, and a secret that only the one who sent it can derive again."""
    fields = [pair for pair in request.POST.lists() if pair[0] not in _PAGE_IDS]
    files = [(name, f.name, _sha256(f)) for name, sent in request.FILES.lists() for f in sent]
    posted = json.dumps([page, request.user.pk, request.get_full_path(), fields, files])
    secret = salted_hmac("batchline.form-posts", posted, algorithm="sha256").digest()
    start = hashlib.sha256(f"{request.user.pk} {page}".encode()).hexdigest()[:_PAGE_CHARACTERS]
    return start + hashlib.sha256(secret).hexdigest()[_PAGE_CHARACTERS:], secret


def _sha256(upload: Any) -> str:
    # A retrained model has the name and the size of the one before it.
    digest = hashlib.file_digest(upload.file, "sha256").hexdigest()
    upload.seek(0)
    return digest


def _claim(digest: str, kept: timedelta) -> FormPost | None:
    """Record a post in place of its page's others. Return None if it is recorded already."""
    now, posts = timezone.now(), FormPost.objects
    answered = Q(digest__startswith=digest[:_PAGE_CHARACTERS], reply__isnull=False)
    outdated = answered & (~Q(digest=digest) | Q(created_at__lt=now - kept))
    try:
        posts.filter(outdated | Q(created_at__lt=now - KEPT)).delete()
        with transaction.atomic():
            return posts.create(digest=digest)
    except IntegrityError:
        return None
    except DatabaseError:
        # On a full disk, the form that deletes unused files must still work.
        return FormPost(digest=digest)


def _record(request: HttpRequest, response: HttpResponse) -> bytes:
    if isinstance(response, SimpleTemplateResponse):
        response.render()
    rights = request.user.get_all_permissions()
    parts = (rights, response.status_code, dict(response.items()), response.content)
    return zlib.compress(msgspec.msgpack.encode(parts), 1)


def _replay(request: HttpRequest, record: bytes) -> HttpResponse:
    """Return a recorded reply, to a user who still has every right that they had then."""
    rights, status, headers, body = msgspec.msgpack.decode(zlib.decompress(record))
    if not request.user.has_perms(rights):
        raise PermissionDenied
    return HttpResponse(body, status=status, headers=headers)


def _cipher(secret: bytes) -> Any:
    # Imported here, since a process that serves no form would hold its megabytes for nothing.
    from cryptography.fernet import Fernet

    return Fernet(urlsafe_b64encode(secret))
