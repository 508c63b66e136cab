"""Rewrites dates, in the spellings that spreadsheets write, as ISO 8601.

Whether the day or the month comes first is decided for each column, from all of its cells.
"""

import datetime
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.core.data import datetimes
from batchline.core.data.tensors import Array
from batchline.core.errors import BadRequest
from inference.jobs.options import DateOrder

_ORDERS: dict[DateOrder, str] = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_MONTHS = {name[:end]: at + 1 for at, name in enumerate(_MONTH_NAMES) for end in (3, 4, None)}
# A year of two digits is in the hundred years from this one.
_FIRST_YEAR = 1950
_LONGEST = 80
# These need no rewriting.
_ISO = (
    r"^[0-9]{4}-[0-9]{2}-[0-9]{2}"
    r"([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?(Z|[+-][0-9]{2}:?[0-9]{2})?)?$"
)
# How a spreadsheet shows a date that has lost its format.
_DAY_COUNT = re.compile(r"[0-9]{5}([.,][0-9]{1,20})?")
_FIELD = r"(?:(\d{1,4})(?:st|nd|rd|th)?|([a-z]{3,9}))"
_BETWEEN = r"(?:[-/.,年月년월] ?| )"
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    rf"{_FIELD}{_BETWEEN}{_FIELD}{_BETWEEN}{_FIELD}[.日일]?"
    r"(?:(?:,? |t| at )(\d{1,2})[:.](\d\d)(?:[:.](\d\d)(?:[.,](\d{1,9}))?)?(?: ?([ap])\.?m\.?)?"
    r" ?(z|utc|gmt)?([+-]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)


class _Spelled(NamedTuple):
    """A date's three fields as they stand, and its time and offset in ISO 8601."""

    fields: tuple[str, str, str]
    time: str

    def day(self, order: DateOrder) -> datetime.date | None:
        """Return the day that the fields mean in this order, if there is one."""
        day, month, year = (self.fields[order.index(letter)] for letter in "dmy")
        if len(day) > 2 or len(year) not in (2, 4) or not (day + year).isdecimal():
            return None
        full = int(year) if len(year) == 4 else _FIRST_YEAR + (int(year) - _FIRST_YEAR) % 100
        try:
            return datetime.date(full, _MONTHS.get(month) or int(month), int(day))
        except ValueError:
            return None

    @property
    def own_order(self) -> DateOrder | None:
        """The order, if a month's name or a year of four digits shows it in this cell alone."""
        first, second, third = self.fields
        if first.isalpha():
            return "mdy"
        if len(first) == 4:
            return "ymd"
        return "dmy" if second.isalpha() and len(third) == 4 else None


@dataclass
class _Evidence:
    """What a column's cells show. Each example is a row's number and its cell."""

    # For each order, the first cell that it cannot read, though another order can.
    against: dict[DateOrder, tuple[int, str]] = field(default_factory=dict)
    # The first cell whose day and month could be swapped, to give another date.
    swappable: tuple[int, str] | None = None
    # The first cell whose year could be at either end.
    reversible: tuple[int, str] | None = None
    firsts: set[str] = field(default_factory=set)
    lasts: set[str] = field(default_factory=set)
    short_years: bool = False
    # Whether some cell's month is a number.
    numeric: bool = False
    # The dates in ISO 8601 whose day and month could be swapped; None once a day is above 12.
    low_days: set[str] | None = field(default_factory=set)


class DateOrderFinder:
    """Finds the order of day, month and year in each column of dates, or takes the one `given`."""

    def __init__(self, given: DateOrder | None) -> None:
        self._given = given
        self._columns: dict[int, _Evidence] = {}
        self.notes: list[str] = []

    def observe(self, column: int, texts: pa.Array, indexes: Array) -> None:
        evidence = self._columns.setdefault(column, _Evidence())
        if evidence.low_days is not None:
            iso = texts.filter(pc.match_substring_regex(texts, _ISO))
            found = evidence.low_days | {*pc.utf8_slice_codeunits(iso, 0, 10).unique().to_pylist()}
            low = all(day[8:] <= "12" for day in found)
            evidence.low_days = {day for day in found if day[8:] != day[5:7]} if low else None
        for at, text in _distinct(texts):
            if not (date := _parse(text)):
                continue
            evidence.short_years |= not any(len(f) == 4 and f.isdecimal() for f in date.fields)
            days = {order: date.day(order) for order in _ORDERS}
            if date.own_order or not any(days.values()):
                continue
            example = int(indexes[at]) + 1, text
            for order, day in days.items():
                if not day:
                    evidence.against.setdefault(order, example)
            if days["dmy"] and days["mdy"] and days["dmy"] != days["mdy"]:
                evidence.swappable = evidence.swappable or example
            # No spreadsheet means the year by the 24 of 24-Mar-01.
            named = date.fields[1].isalpha() and days["dmy"]
            if days["ymd"] and days["ymd"] != days["dmy"] and not named:
                evidence.reversible = evidence.reversible or example
            evidence.numeric |= date.fields[1].isdecimal()
            evidence.firsts.add(date.fields[0])
            evidence.lasts.add(date.fields[2])

    def decide(self, names: Mapping[int, str]) -> dict[int, DateOrder]:
        """Return each column's order, or raise BadRequest if a column leaves it in doubt."""
        orders = {}
        for column, evidence in self._columns.items():
            name, how = names[column][:40], []
            if evidence.firsts:
                _check_not_half_converted(name, evidence)
                orders[column] = self._given or _shown(name, evidence)
                how.append(_ORDERS[orders[column]])
            if evidence.short_years:
                how.append(f"with years from {_FIRST_YEAR} to {_FIRST_YEAR + 99}")
            if how:
                self.notes.append(f"the dates in {name} are read {', '.join(how)}")
        return orders


def _check_not_half_converted(name: str, evidence: _Evidence) -> None:
    """Refuse a column that a spreadsheet has opened with the day and the month the wrong way round.

    It then makes dates of the cells whose days are up to 12, and leaves the others as text.
    """
    left = evidence.against.get("mdy") or evidence.against.get("dmy")
    if left and evidence.numeric and not evidence.swappable and len(evidence.low_days or ()) > 1:
        raise BadRequest(
            f"row {left[0]}, column {name}: {left[1]} is text, among dates whose days are all 12 "
            "or less, so a spreadsheet has probably swapped their days and months. Use the file "
            "that it opened or, if those dates are right, make dates of the texts too"
        )


def _shown(name: str, evidence: _Evidence) -> DateOrder:
    def ask(example: tuple[int, str], doubt: str, answers: str) -> BadRequest:
        return BadRequest(
            f"row {example[0]}, column {name}: {doubt.format(example[1])} Set the option "
            f"`date_order` to {answers}"
        )

    against, either = evidence.against, "dmy for day first, or mdy for month first"
    year_last = [order for order in _ORDERS if order != "ymd" and order not in against]
    # Years of two digits seldom come first. Where they do, they vary less than the days, or the
    # days are so low that they would make old years: 24-03-01 is hardly of 2001.
    if evidence.reversible and "ymd" not in against:
        varies_less = len(evidence.firsts) < len(evidence.lasts)
        is_later = min(map(int, evidence.firsts)) >= min(map(int, evidence.lasts))
        if varies_less or is_later or not year_last:
            raise ask(evidence.reversible, "which is the year in {}?", "dmy, mdy or ymd")
    if not year_last:
        row, text = against["mdy"]
        doubt = f"{{}} has its month first, but {text} in row {row} has its day first."
        raise ask(against["dmy"], doubt, either)
    if len(year_last) > 1 and evidence.swappable:
        doubt = "is the day or the month first in {}? No other cell of the column shows it."
        raise ask(evidence.swappable, doubt, either)
    return year_last[0]


def as_iso(texts: pa.Array, order: DateOrder | None) -> tuple[pa.Array, dict[int, str]]:
    """Rewrite a column's dates. Also return the fault of each cell that is none, by position."""
    written, faults = {}, {}
    for _, text in _distinct(texts):
        if date := _parse(text):
            read_as = date.own_order or order or "dmy"
            if day := date.day(read_as):
                written[text] = f"{day.isoformat()}{date.time}"
            else:
                faults[text] = f"{text.strip()!r} is not a date, read {_ORDERS[read_as]}"
        elif _DAY_COUNT.fullmatch(text):
            faults[text] = f"expected a date, got the number {text}; format the column as dates"
        elif not (text.startswith("[") or _is_iso(text)):
            faults[text] = f"expected a date such as 2024-03-01 or 1 Mar 2024, got {text[:40]!r}"
    if not (written or faults):
        return texts, {}
    cells = texts.to_pylist()
    rewritten = pa.array([written.get(cell, cell) for cell in cells], texts.type)
    return rewritten, {at: faults[cell] for at, cell in enumerate(cells) if cell in faults}


def _is_iso(text: str) -> bool:
    try:
        return bool(datetimes.check(np.array([text], object)))
    except ValueError:
        return False


def all_are_dates(texts: pa.Array) -> bool:
    """Return whether a column has cells, and all are dates in some order."""
    spelled = (_parse(text) for _, text in _distinct(texts))
    return texts.null_count < len(texts) and all(
        date and any(map(date.day, _ORDERS)) for date in spelled
    )


def _distinct(texts: pa.Array) -> Iterator[tuple[int, str]]:
    """Yield each text that is not plain ISO 8601 once, with its first position."""
    distinct = pc.unique(texts.filter(pc.invert(pc.match_substring_regex(texts, _ISO))))
    if len(distinct):
        yield from zip(pc.index_in(distinct, texts).to_pylist(), distinct.to_pylist(), strict=True)


def _parse(text: str) -> _Spelled | None:
    # Splitting also drops the narrow space that some programs put before AM.
    match = len(text) <= _LONGEST and _DATE.fullmatch(" ".join(text.lower().split()))
    if not match:
        return None
    first, second, third = (match[at] or match[at + 1] for at in (1, 3, 5))
    hour, minute, seconds, fraction, half, utc, offset = match.groups()[6:]
    if any(each.isalpha() and each not in _MONTHS for each in (first, second, third)):
        return None
    if not hour:
        return _Spelled((first, second, third), "")
    if half and int(hour) > 12:
        return None
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    time = f"T{hours:02}:{minute}:{seconds or '00'}{'.' + fraction if fraction else ''}"
    return _Spelled((first, second, third), time + (offset or ("Z" if utc else "")))
