"""Where a CSV file's table begins, and what parts its cells."""

import codecs
import csv
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batchline.core.errors import BadRequest
from batchline.core.signature import Signature
from inference.jobs.readers.layout import folded, is_required, vector_input
from inference.jobs.readers.numbers import looks_numeric

MAX_ROW_BYTES = 2**24
# The last wins a tie: a comma beside another delimiter is a decimal mark, or part of a text.
_DELIMITERS = ",|;\t"
# For a file of one column, in which a whole line is the cell.
_NO_DELIMITER = "\x1f"
_SAMPLE_LINES = 200
_SAMPLE_BYTES = 2**21
_MAX_TITLE_ROWS = 50

csv.field_size_limit(MAX_ROW_BYTES)


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]
    # Where the first row begins, in bytes and in lines.
    offset: int
    lines: int
    sample: list[list[str]]
    notes: list[str]


class _Record(NamedTuple):
    cells: list[str]
    # It is the lines from `start` to before `end`, counted from 0.
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(path: Path, signature: Signature) -> Header:
    lines = _first_lines(path)
    parses = {delimiter: _records(lines, delimiter) for delimiter in _DELIMITERS}
    if not all(parses.values()):
        raise BadRequest("the file has no rows")
    delimiter, at = _by_names(parses, signature) or _by_shape(parses, signature)
    records = parses[delimiter]
    first = records[at]
    if len(first.cells) == 1:
        delimiter = _NO_DELIMITER
    notes = [f"the table begins on line {first.start + 1}"] if at else []
    rows = [record.cells for record in records[at + 1 :]]
    names, begin = _fitted([cell.strip() for cell in first.cells], rows), first.end
    if _is_data(first, rows, signature):
        rows, begin = [first.cells, *rows], first.start
        names = [str(number + 1) for number in range(len(names))]
        notes.append(f"line {begin + 1} holds numbers, so it is read as a row, not as a header")
    offset = sum(len(line.encode()) for line in lines[:begin])
    with path.open("rb") as file:
        offset += 3 if file.read(3) == codecs.BOM_UTF8 else 0
    sample = [row for row in rows if len(row) == len(names)]
    return Header(delimiter, names, offset, begin, sample, notes)


def _first_lines(path: Path) -> list[str]:
    lines: list[str] = []
    size = 0
    with path.open(encoding="utf-8-sig", newline="") as file:
        while len(lines) < _SAMPLE_LINES and (size < _SAMPLE_BYTES or len(lines) < 3):
            if not (line := file.readline(MAX_ROW_BYTES)):
                break
            lines.append(line)
            size += len(line)
    return lines


def _records(lines: list[str], delimiter: str) -> list[_Record]:
    reader = csv.reader(lines, delimiter=delimiter)
    records, start = [], 0
    for cells in reader:
        records.append(_Record(cells, start, reader.line_num))
        start = reader.line_num
    return [record for record in records if record.filled]


def _by_names(parses: dict[str, list[_Record]], signature: Signature) -> tuple[str, int] | None:
    """The first row that names the inputs. A title may too, but it is not as wide as the rows."""
    known = {folded(spec.name) for spec in signature.inputs}
    needed = {folded(spec.name) for spec in signature.inputs if is_required(spec)}
    found = []
    for delimiter, records in parses.items():
        for at, record in enumerate(records[:_MAX_TITLE_ROWS]):
            names = set(map(folded, record.cells))
            if not (names & known and names >= needed):
                continue
            # A cell of a vector's rows may happen to be the input's name.
            above = (row for rows in parses.values() for row in rows if row.start <= record.start)
            if not any(r.filled >= record.filled and _holds_numbers(r, signature) for r in above):
                found.append((_heads_table(records, at), -at, len(record.cells), delimiter))
    return (max(found)[3], -max(found)[1]) if found else None


def _heads_table(records: list[_Record], at: int) -> bool:
    """Whether it has several columns, and most of the file is rows of as many under it."""
    head = records[at].cells
    width = len(head)
    rows = sum(len(row.cells) >= width and not any(row.cells[width:]) for row in records[at:])
    return any(head[1:]) and 2 * rows >= max(len(records), 4)


def _by_shape(parses: dict[str, list[_Record]], signature: Signature) -> tuple[str, int]:
    """The first row that is as wide and as full as most are, under the most regular delimiter."""

    def usual(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(record.cells) for record in parses[delimiter])
        return max(widths.items(), key=lambda pair: pair[::-1])

    def regularity(delimiter: str) -> tuple[bool, float, int]:
        width, count = usual(delimiter)
        return width > 1, count / len(parses[delimiter]), _DELIMITERS.index(delimiter)

    delimiter = max(parses, key=regularity)
    records, (width, _) = parses[delimiter], usual(delimiter)
    fullest = max(record.filled for record in records if len(record.cells) == width)
    # The column of a DataFrame's index has no name.
    least = max(fullest - 1, min(_vector_size(signature), fullest), min(2, fullest))
    for at, record in enumerate(records):
        if record.filled >= least and (len(record.cells) == width or record.filled == fullest):
            return delimiter, at
        # A first row that lacks a cell is a row all the same.
        if len(record.cells) == width and _holds_numbers(record, signature):
            return delimiter, at
    raise AssertionError("the fullest row is one of them")


def _fitted(names: list[str], rows: list[list[str]]) -> list[str]:
    """Some programs end only the header, or only the rows, with a delimiter."""
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else len(names)
    extra = [*names[width:], *(cell for row in rows for cell in row[len(names) : width])]
    if len(names) == 1 or any(cell.strip() for cell in extra):
        return names
    return (names + [""] * width)[:width]


def _vector_size(signature: Signature) -> int:
    spec = vector_input(signature)
    return max(math.prod(spec.shape), 1) if spec else 0


def _holds_numbers(record: _Record, signature: Signature) -> bool:
    size = _vector_size(signature)
    return bool(size) and 2 * sum(map(looks_numeric, record.cells)) > max(size, record.filled - 2)


def _is_data(first: _Record, rows: list[list[str]], signature: Signature) -> bool:
    """Whether a file for a vector input has no header."""
    if not _holds_numbers(first, signature):
        return False
    numbers = {at: cell.strip() for at, cell in enumerate(first.cells) if looks_numeric(cell)}
    if list(numbers.values()) != [str(number) for number in range(len(numbers))]:
        return True
    # pandas numbers the columns that have no names.
    cells = [row[at] for row in rows for at in numbers if at < len(row) and looks_numeric(row[at])]
    if any(not cell.strip().lstrip("+-").isdecimal() for cell in cells):
        return False
    raise BadRequest(
        f"line {first.start + 1} counts from 0, so it may be a header or a row; "
        "give the file a header of names"
    )
