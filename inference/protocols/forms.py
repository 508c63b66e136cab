"""Reads multipart forms, and a body inside a form as DJL Serving takes it: `-F data=@file`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.core.files.uploadhandler import MemoryFileUploadHandler
from django.http import QueryDict
from django.http.multipartparser import MultiPartParser, MultiPartParserError

from batchline.codecs.tensors.formats import media_type
from batchline.core.errors import BadRequest

_MULTIPART = "multipart/form-data"
MODEL_FIELDS = ("model_name", "model_version")
_FIRST_FIELDS = tuple(f"{name}=".encode() for name in ("data", *MODEL_FIELDS))


class _InMemory(MemoryFileUploadHandler):
    """Keeps an upload of any size in memory, where the whole body already is."""

    def handle_raw_input(self, *args: Any, **kwargs: Any) -> None:
        self.activated = True


def is_form(body: bytes, content_type: str) -> bool:
    """Return whether the body is a form.

    `curl -d` labels anything as a URL-encoded form, so such a body must also start with a known
    field.
    """
    label = media_type(content_type)
    encoded = label == "application/x-www-form-urlencoded" and body.startswith(_FIRST_FIELDS)
    return encoded or label == _MULTIPART


def read_multipart(body: bytes, content_type: str) -> tuple[Any, Any]:
    """Return a multipart form's texts and its uploads, as Django's request holds them."""
    if media_type(content_type) != _MULTIPART:
        raise BadRequest(f"expected a body of the type {_MULTIPART}")
    meta = {"CONTENT_TYPE": content_type, "CONTENT_LENGTH": len(body)}
    with _explained():
        return MultiPartParser(meta, io.BytesIO(body), [_InMemory()], "utf-8").parse()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (MultiPartParserError, SuspiciousOperation, ValueError, LookupError) as error:
        raise BadRequest(f"the form cannot be read: {str(error)[:200]}") from None


def read(body: bytes, content_type: str) -> tuple[bytes, str, dict[str, str]]:
    """Return the content of the field `data`, its content type, and the other fields.

    Without a field of that name, the first field that does not name the model is used.
    """
    if media_type(content_type) == _MULTIPART:
        fields, files = read_multipart(body, content_type)
    else:
        with _explained():
            fields, files = QueryDict(body), {}
    names = [name for name in (*files, *fields) if name not in MODEL_FIELDS]
    if not names:
        raise BadRequest("the form has no field named data")
    name = "data" if "data" in names else names[0]
    options = {other: str(fields[other]) for other in fields if other != name}
    if name in files:
        # curl gives this type to every file whose suffix it does not know.
        label = files[name].content_type.replace("application/octet-stream", "")
        return files[name].read(), label, options
    return str(fields[name]).encode(), "", options
