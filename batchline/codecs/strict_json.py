"""Reads a body of strict JSON into a typed envelope."""

import codecs
from typing import TypeVar

import msgspec

from batchline.core.config.options import explain
from batchline.core.errors import BadRequest

T = TypeVar("T")


def decode(body: bytes | memoryview | msgspec.Raw, decoder: "msgspec.json.Decoder[T]") -> T:
    """Read an envelope of strict JSON. Raises BadRequest, naming the place."""
    try:
        if isinstance(body, bytes):
            body = body.removeprefix(codecs.BOM_UTF8)
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        message, place = explain(error)
        raise BadRequest(message, place.lstrip(".") or None) from error
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        raise BadRequest(f"the body is not valid JSON: {cause[:1].lower()}{cause[1:]}") from error
    except RecursionError:
        raise BadRequest("the body is nested too deeply") from None
