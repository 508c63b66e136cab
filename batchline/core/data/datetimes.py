"""Checks, takes apart and writes the ISO 8601 texts that a DATETIME tensor holds.

Text keeps what no array of numbers can: each value's own offset, and nanoseconds in any year. The
form that is kept is `2024-03-01`, or `2024-03-01T10:00:00` with perhaps a fraction and an offset.
"""

import datetime
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The missing value, as NaN is for floats.
NAT = "NaT"
EXPECTED = "a date or time in ISO 8601, such as 2024-03-01 or 2024-03-01T10:00:00+01:00"

_ZEROED = str.maketrans("123456789", "0" * 9)
_KEPT = re.compile(r"NaT|0000-00-00(T00:00:00(\.0{1,9})?(Z|[+-]00:00(:00)?)?)?")
_SPELLED = re.compile(
    r"(\d{4})-?(\d\d)-?(\d\d)"
    r"(?:[T ](\d\d)(?::?(\d\d)(?::?(\d\d)(?:[.,](\d{1,9})0*)?)?)?"
    r"(?: ?(?:(Z)|([+-]\d\d)(?::?(\d\d)(:\d\d)?)?))?)?",
    re.ASCII | re.IGNORECASE,
)
_OFFSET = re.compile(r"([+-])([01]\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?", re.ASCII)
_LONGEST = 38


class DatetimeParts(NamedTuple):
    """Flat arrays of what some datetimes say."""

    # What the clock showed, to the second. NaT is a missing value.
    clock: NDArray[Any]
    nanoseconds: NDArray[Any]
    # Seconds ahead of UTC, or NaN for a value with no offset.
    offset: NDArray[Any]


def check(array: NDArray[Any]) -> list[str]:
    """Return an array's elements as flat texts in the kept form, or raise ValueError.

    They may be text, bytes, datetime64, or the dates and times of Python or pandas.
    """
    elements = (write(array) if array.dtype.kind == "M" else array).ravel().tolist()
    if not elements:
        return []
    texts = elements if set(map(type, elements)) == {str} else list(map(_text, elements))
    joined = "\n".join(texts).replace(" ", "T")
    # A column's values have few layouts, so that one match stands for thousands.
    layouts = joined.translate(_ZEROED).split("\n")
    if len(layouts) == len(texts) and all(map(_KEPT.fullmatch, set(layouts))):
        texts = joined.split("\n")
    else:
        texts = list(map(_respelled, texts))
    take_apart(texts)
    return texts


def take_apart(texts: Sequence[str]) -> DatetimeParts:
    """Read texts of the kept form. Raise ValueError for a day, time or offset that cannot be."""
    packed = np.array(texts, f"S{_LONGEST}")
    try:
        clock = packed.astype("S19").astype("datetime64[s]")
    except ValueError:
        raise ValueError("a day or a time that does not exist") from None
    tails = np.ascontiguousarray(packed.view(np.uint8).reshape(-1, _LONGEST)[:, 19:])
    nanoseconds, offset = np.zeros(len(clock), np.int64), np.full(len(clock), np.nan)
    if (has_fraction := tails[:, :1] == ord(".")).any():
        digits = tails[:, 1:10] - np.uint8(ord("0"))
        in_fraction = np.logical_and.accumulate(digits < 10, axis=1) & has_fraction
        nanoseconds = (digits * in_fraction) @ 10 ** np.arange(8, -1, -1)
    if tails[:, 0].any():
        ends = tails.view(f"S{_LONGEST - 19}").ravel()
        ends = (np.char.lstrip(ends, b".0123456789") if has_fraction.any() else ends).tolist()
        seconds = {end: offset_seconds(end.decode()) if end else np.nan for end in set(ends)}
        offset = np.fromiter(map(seconds.get, ends), np.float64, len(ends))
    return DatetimeParts(clock, nanoseconds, offset)


def offset_seconds(text: str) -> int:
    """Return how far an offset such as `+01:00` or `Z` is ahead of UTC, or raise ValueError."""
    if not (match := _OFFSET.fullmatch("+00:00" if text == "Z" else text)):
        raise ValueError("an offset that does not exist")
    seconds = int(match[2]) * 3600 + int(match[3]) * 60 + int(match[4] or 0)
    return -seconds if match[1] == "-" else seconds


def write(clock: NDArray[Any], utc: NDArray[Any] | None = None) -> NDArray[Any]:
    """Turn datetime64 values into an array of texts. With the same instants in `utc`, add offsets.

    Each value gets the digits that it needs, so that its text does not depend on its neighbours.
    """
    shape, clock = clock.shape, clock.ravel()
    if np.datetime_data(clock.dtype)[0] in ("Y", "M", "W", "D", "generic"):
        return clock.astype("datetime64[D]").astype(str).astype(object).reshape(shape)
    texts = np.full(len(clock), NAT, object)
    present = ~np.isnat(clock)
    left = present.copy()
    for unit in ("s", "ms", "us", "ns"):
        exact = left if unit == "ns" else left & (clock.astype(f"datetime64[{unit}]") == clock)
        texts[exact] = np.datetime_as_string(clock[exact], unit)
        if not (left := left & ~exact).any():
            break
    if utc is not None:
        ahead = (clock - utc.ravel())[present] // np.timedelta64(1, "s")
        distinct, which = np.unique(ahead, return_inverse=True)
        texts[present] += np.array([_offset_text(int(each)) for each in distinct], object)[which]
    return texts.reshape(shape)


def _offset_text(seconds: int) -> str:
    zone = datetime.timezone(datetime.timedelta(seconds=seconds))
    return datetime.time(tzinfo=zone).isoformat()[len("00:00:00") :]


def _text(element: object) -> str:
    if isinstance(element, bytes):
        return element.decode(errors="replace")
    if isinstance(element, datetime.date):
        return element.isoformat()
    if isinstance(element, np.datetime64):
        return str(write(np.asarray(element)).item())
    if not isinstance(element, str):
        raise ValueError(type(element).__name__)
    return str(element)


def _respelled(text: str) -> str:
    """Turn any of ISO 8601's spellings of a calendar date or time into the kept form."""
    if text == NAT:
        return text
    if not (match := _SPELLED.fullmatch(text)):
        raise ValueError("other text")
    year, month, day, hour, minute, second, fraction, utc, hours, minutes, rest = match.groups()
    time = f"T{hour}:{minute or '00'}:{second or '00'}" if hour else ""
    offset = "Z" if utc else f"{hours}:{minutes or '00'}{rest or ''}" if hours else ""
    return f"{year}-{month}-{day}{time}{'.' + fraction if fraction else ''}{offset}"
