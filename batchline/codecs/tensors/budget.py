"""Checks the shapes that a message declares against the limits, before anything is allocated."""

from collections.abc import Sequence

from batchline.core.data.limits import Limits
from batchline.core.data.tensors import DTYPES, TEXTS
from batchline.core.data.values import MAX_RANK
from batchline.core.errors import BadRequest, TooLarge
from batchline.core.system.reservations import reserved

MAX_TENSORS = 10_000
# A string is a Python object, so it costs many times what a number does.
NUMBERS_PER_STRING = 16
# Smaller tensors are counted only once they are queued.
_FEW = 2**14


class SizeBudget:
    """Adds up the tensors that one message declares, and refuses it once they pass a limit."""

    __slots__ = ("_bytes", "_elements", "_limits", "_strings")

    def __init__(self, limits: Limits, tensors: int) -> None:
        check_tensor_count(tensors)
        self._limits = limits
        self._bytes = self._elements = self._strings = 0

    def claim(self, name: str, datatype: str, shape: Sequence[int]) -> int:
        """Account for one tensor and return its number of elements."""
        if datatype not in DTYPES:
            known = ", ".join(DTYPES)
            raise BadRequest(f"unknown datatype {datatype[:40]!r}; expected {known}", name[:256])
        if len(shape) > MAX_RANK:
            raise BadRequest(f"has {len(shape)} axes; the limit is {MAX_RANK}", name[:256])
        # An empty tensor pays for its other axes, which become nested lists in JSON.
        cost = 1
        for length in shape:
            if not 0 <= length < 2**63:
                raise BadRequest(f"an axis cannot have length {str(length)[:40]}", name[:256])
            cost *= length or 1
        self._elements += cost
        self._limits.check_elements(self._elements)
        if datatype in TEXTS:
            self._strings += cost
            most = max(self._limits.max_elements // NUMBERS_PER_STRING, self._limits.max_items)
            if self._strings > most:
                raise TooLarge(
                    f"the request has {self._strings} strings; the limit is {most} "
                    f"(BATCHLINE_MAX_ELEMENTS divided by {NUMBERS_PER_STRING})"
                )
        if cost > _FEW:
            self._bytes += (
                cost * DTYPES[datatype].itemsize * (NUMBERS_PER_STRING if datatype in TEXTS else 1)
            )
            reserved().expect(self._bytes)
        return 0 if 0 in shape else cost


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise TooLarge(f"the request has {count} tensors; the limit is {MAX_TENSORS}")
