"""Reads JSON as other servers' clients write it, with a bare NaN or Infinity among the numbers."""

import re
from typing import TypeVar

import msgspec

from batchline.codecs import strict_json
from batchline.core.errors import BadRequest

T = TypeVar("T")

# The closing quote is optional so that a string without one is scanned only once.
_STRING_OR_CONSTANT = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?|(NaN|-?Infinity)', re.DOTALL)


def decode(text: bytes, decoder: "msgspec.json.Decoder[T]") -> T:
    """Decode as `strict_json.decode` does, but read a bare NaN or Infinity as a string."""
    try:
        return strict_json.decode(text, decoder)
    except BadRequest:
        if b"NaN" not in text and b"Infinity" not in text:
            raise
    quoted = bytearray()
    done = 0
    for match in _STRING_OR_CONSTANT.finditer(text):
        if match[1]:
            quoted += b'%b"%b"' % (text[done : match.start()], match[1])
            done = match.end()
    return strict_json.decode(bytes(quoted) + text[done:], decoder)
