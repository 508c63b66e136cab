"""Reads a request's body as JSON or as a multipart form, for a serializer to validate.

DRF's `request.data` is not used, because it reads a chunked body as empty, and parses a form
before its size can be checked.
"""

import codecs
from collections.abc import Callable
from typing import Any

import msgspec
from django.conf import settings
from django.http import QueryDict
from django.http.multipartparser import MultiPartParserError
from rest_framework.request import Request

from batchline.codecs.tensors import json_sizes
from batchline.core.errors import BadRequest

FORM = "multipart/form-data"


def read_json(request: Request) -> Any:
    """Return the body as JSON, whatever its content type says."""
    json_sizes.check_values(request.body, settings.BATCHLINE_LIMITS)
    try:
        return msgspec.json.decode(request.body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from error


def is_form(request: Request) -> bool:
    """Return whether the request says that its body is a multipart form."""
    return request.content_type.lower().startswith(FORM)


def has_length(request: Request) -> bool:
    """Return whether the request gives its body's length. Django reads no form without it."""
    return bool(request.META.get("CONTENT_LENGTH", "").isdecimal())


def read_form(request: Request, check_size: Callable[[int], None]) -> QueryDict:
    """Return a form's texts and files together, once `check_size` has accepted its length."""
    if not has_length(request):
        raise BadRequest("an upload needs a Content-Length header")
    check_size(int(request.META["CONTENT_LENGTH"]))
    try:
        form = request._request.POST.copy()
    except MultiPartParserError as error:
        raise BadRequest(f"the body is not a valid multipart form: {error}") from error
    files: Any = request._request.FILES
    form.update(files)
    return form
