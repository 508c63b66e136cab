"""Counts the objects that JSON would become, from its bytes alone, and refuses too many.

Two bytes of JSON can become a Python object of a hundred. A rectangle of numbers becomes none.
"""

import re

import numpy as np

from batchline.core.data.limits import Limits
from batchline.core.errors import TooLarge
from batchline.core.system.reservations import reserved

_OBJECT_BYTES = 100
# A shorter text is not worth counting.
_SMALL_BYTES = 2**18
_STEP = 2**20
# The closing quote is optional so that a string without one is scanned only once.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_DEPTH_STEPS = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")
_NO_MARKS = bytes(set(range(256)) - set(b"[{]},"))


class Values:
    """Counts a request's values and lists that are read one by one, and refuses too many."""

    __slots__ = ("_count", "_limits")

    def __init__(self, limits: Limits) -> None:
        self._limits, self._count = limits, 0

    def claim(self, text: bytes) -> None:
        if text.startswith((b"[", b"{")):
            self._count += count_values(text)
            what = "values and lists outside full rectangles of numbers"
            _claim(self._count, what, self._limits)


def check_strings(body: bytes, limits: Limits) -> None:
    """Refuse a body with too many strings. A `Values` counts the rest of a body with tensors."""
    if len(body) > _SMALL_BYTES:
        _claim(body.count(b'"') // 2, "strings and keys", limits)


def check_values(body: bytes, limits: Limits) -> None:
    """Refuse a body that is to be read whole, if it has too many strings, values or lists."""
    if len(body) > _SMALL_BYTES:
        check_strings(body, limits)
        _claim(count_values(body), "values and lists", limits)


def depth_and_length(text: bytes) -> tuple[int, int]:
    """Return how deep valid JSON is nested, and the length of its outer list if not empty."""
    steps = np.frombuffer(_STRING.sub(b"", text).translate(_DEPTH_STEPS, _NO_MARKS), np.int8)
    level, deepest, length = 0, 0, 1
    for start in range(0, len(steps), _STEP):
        some = steps[start : start + _STEP]
        levels = some.cumsum(dtype=np.int32) + level
        level, deepest = int(levels[-1]), max(deepest, int(levels.max()))
        length += int(np.count_nonzero((levels == 1) & (some == 0)))
    return deepest, length


def count_values(text: bytes) -> int:
    bare = _STRING.sub(b"", text) if b'"' in text else text
    return bare.count(b",") + bare.count(b"[") + bare.count(b"{")


def _claim(count: int, what: str, limits: Limits) -> None:
    most = max(limits.max_elements // 8, 16 * limits.max_items)
    if count > most:
        raise TooLarge(f"the body has more than {most} {what} (BATCHLINE_MAX_ELEMENTS)")
    reserved().expect(count * _OBJECT_BYTES)
