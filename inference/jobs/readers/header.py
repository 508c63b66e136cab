"""Finds a CSV file's delimiter, its header, and the line on which its table begins."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batchline.codecs.files.table_layout import vector_input
from batchline.core.data.columns import MAX_COLUMNS, check_width, folded
from batchline.core.data.signature import Signature
from batchline.core.errors import BadRequest
from inference.jobs.readers.numbers import is_absent, looks_numeric
from inference.jobs.readers.records import Dialect, LineReader, open_text

# The last wins a tie: a comma beside another delimiter is a decimal mark, or part of a text.
_DELIMITERS = ",|;\t"
# For a file of one column, in which a whole line is the cell.
_NO_DELIMITER = "\x1f"
_SAMPLE_LINES = 200
_SAMPLE_BYTES = 2**21
_MAX_TITLE_ROWS = 50
# After a delimiter. The csv module skips only plain spaces there.
_NO_BREAK = re.compile(f"(?<=[{_DELIMITERS}])\u00a0")
_QUOTED = re.compile(r'"[^"]*"')
# What a spreadsheet saves for a formula that failed, in any language: #DIV/0!, #NV or Err:502.
_FAILED_FORMULA = re.compile(r"#\S{1,20}[!?]|#N/?[A-Z]|Err:[0-9]{3}")


@dataclass(frozen=True)
class CsvHeader:
    """What the first lines of a CSV file show: its dialect, column names and sample rows."""

    dialect: Dialect
    # If the file has no header, the names are the columns' numbers.
    names: list[str]
    # How many lines come before the first row.
    lines: int
    sample: list[list[str]]
    notes: list[str]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.sample]


class _CsvRecord(NamedTuple):
    cells: list[str]
    # It is the lines from `start` to before `end`, counted from 0.
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(path: Path, signature: Signature, is_sheet: bool = False) -> CsvHeader:
    """Find the header by the signature's names or, failing that, by the shape of the rows.

    A workbook's sheet has been written with commas, and with no spaces but its cells' own.
    """
    lines = _first_lines(path)
    parses = {
        delimiter: _records(lines, delimiter) for delimiter in ("," if is_sheet else _DELIMITERS)
    }
    if not all(parses.values()):
        raise BadRequest("the file has no rows")
    delimiter, at = _by_names(parses, signature) or _by_shape(parses, signature)
    records = parses[delimiter]
    first = records[at]
    check_width(len(first.cells))
    is_given = not _is_data(first, [record.cells for record in records[at + 1 :]], signature)
    rows = [record.cells for record in records[at + is_given :]]
    given = [cell.strip() for cell in first.cells]
    names = _fitted(given, rows)
    spaced = not is_sheet and _is_spaced(lines, first, records[at + 1 :], delimiter)
    named = min(len(given), len(names))
    delimiter = delimiter if len(given) > 1 else _NO_DELIMITER
    dialect = Dialect(delimiter, len(names), named, spaced, is_given)
    if not is_given:
        names = [str(number + 1) for number in range(len(names))]
        # With no header to end the titles, a line that holds a value is a row, if a bad one.
        first = next(record for record in records if _holds_value(record) or record is first)
    line = "the sheet's row" if is_sheet else "line"
    notes = [f"the table begins on {line} {first.start + 1}"] if first.start else []
    if not is_given:
        notes.append(f"{line} {first.start + 1} holds numbers, so it is a row, not a header")
    sample = [row for row in rows if len(row) == len(names)]
    return CsvHeader(dialect, names, first.end if is_given else first.start, sample, notes)


def _first_lines(path: Path) -> list[str]:
    lines: list[str] = []
    size = 0
    with open_text(path) as file:
        for line in iter(LineReader(file).start, ""):
            lines.append(_NO_BREAK.sub(" ", line))
            size += len(line)
            if len(lines) >= _SAMPLE_LINES or (size >= _SAMPLE_BYTES and len(lines) >= 3):
                break
    return lines


def _records(lines: list[str], delimiter: str) -> list[_CsvRecord]:
    reader = csv.reader(_narrowed(lines, delimiter), delimiter=delimiter, skipinitialspace=True)
    records, start = [], 0
    for cells in reader:
        records.append(_CsvRecord(cells[: MAX_COLUMNS + 1], start, reader.line_num))
        start = reader.line_num
    return [record for record in records if record.filled]


def _narrowed(lines: list[str], delimiter: str) -> Iterator[str]:
    """Cut the lines that have more cells than a table may, before an object is made of each."""
    for line in lines:
        bare = _QUOTED.sub("", line) if line.count(delimiter) > MAX_COLUMNS else ""
        cells = bare.split(delimiter, MAX_COLUMNS + 1)
        yield delimiter.join(cells[:-1]) if len(cells) > MAX_COLUMNS + 1 else line


def _is_spaced(lines: list[str], first: _CsvRecord, rows: list[_CsvRecord], delimiter: str) -> bool:
    """Return whether cells have spaces around them: in the header, or before every number too."""

    def pads(record: _CsvRecord) -> bool:
        text = _QUOTED.sub("_", "".join(lines[record.start : record.end])).rstrip()
        cells = text.removesuffix(delimiter).split(delimiter)
        led = all(cell.startswith(" ") or not cell for cell in cells[1:])
        return len(cells) > 1 and (led or any(cell.endswith("  ") for cell in cells[:-1]))

    numbers = any(looks_numeric(cell) for row in rows for cell in row.cells[1:])
    return pads(first) or (numbers and all(map(pads, rows)))


def _by_names(parses: dict[str, list[_CsvRecord]], signature: Signature) -> tuple[str, int] | None:
    """Return the delimiter and index of the first row that names the inputs, or None.

    A title may name them too, but it is not as wide as the rows.
    """
    known = {folded(name) for spec in signature.inputs for name in (spec.name, *spec.columns)}
    needed = [
        (folded(spec.name), {*map(folded, spec.columns or [spec.name])})
        for spec in signature.inputs
        if spec.required
    ]
    found = []
    for delimiter, records in parses.items():
        for at, record in enumerate(records[:_MAX_TITLE_ROWS]):
            names = set(map(folded, record.cells))
            if not (names & known and all(own in names or names >= each for own, each in needed)):
                continue
            # A cell of a vector's rows may happen to be a name. Several words under one line of
            # numbers are a header all the same: that line numbers the columns.
            words = sum(not looks_numeric(name) for name in names & known)
            above = (row for rows in parses.values() for row in rows if row.start <= record.start)
            if (at == 1 and words > 1) or not any(
                row.filled >= record.filled and _holds_numbers(row, signature) for row in above
            ):
                found.append((_heads_table(records, at), -at, len(record.cells), delimiter))
    return (max(found)[3], -max(found)[1]) if found else None


def _heads_table(records: list[_CsvRecord], at: int) -> bool:
    """Return whether a record has several columns, and most of the file is such rows under it."""
    head = records[at].cells
    width = len(head)
    rows = sum(len(row.cells) >= width and not any(row.cells[width:]) for row in records[at:])
    return any(head[1:]) and 2 * rows >= max(len(records), 4)


def _by_shape(parses: dict[str, list[_CsvRecord]], signature: Signature) -> tuple[str, int]:
    """Return the most regular delimiter, and the first row that is as wide and full as most."""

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
        if len(record.cells) == width and _holds_numbers(record, signature, gaps=False):
            return delimiter, at
    raise AssertionError("the fullest row is one of them")


def _fitted(names: list[str], rows: list[list[str]]) -> list[str]:
    """Fit the names to the rows' width, in case only one of the two ends with a delimiter."""
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else len(names)
    extra = [*names[width:], *(cell for row in rows for cell in row[len(names) : width])]
    if len(names) == 1 or any(cell.strip() for cell in extra):
        return names
    return (names + [""] * width)[:width]


def _vector_size(signature: Signature) -> int:
    spec = vector_input(signature)
    return max(math.prod(spec.shape), 1) if spec else 0


def _is_value(cell: str) -> bool:
    """Return whether a cell holds a number, or a text that stands in place of one."""
    text = cell.strip()
    return bool(
        text and (looks_numeric(text) or is_absent(text) or _FAILED_FORMULA.fullmatch(text))
    )


def _holds_value(record: _CsvRecord) -> bool:
    return any(map(_is_value, record.cells))


def _holds_numbers(record: _CsvRecord, signature: Signature, gaps: bool = True) -> bool:
    """Return whether a record looks like a row for the vector input."""
    spec, size = vector_input(signature), _vector_size(signature)
    # Elements may be named by numbers, as a spectrum's wavelengths are.
    if not spec or (spec.columns and {cell.strip() for cell in record.cells} >= {*spec.columns}):
        return False
    values = sum(map(_is_value, record.cells))
    gappy = gaps and values == record.filled > 0 and len(record.cells) >= size
    return gappy or 2 * values > max(size, record.filled - 2)


def _is_data(first: _CsvRecord, rows: list[list[str]], signature: Signature) -> bool:
    """Return whether the first record is a row for the vector input, and so not a header."""
    if not _holds_numbers(first, signature):
        return False
    numbers = {at: cell.strip() for at, cell in enumerate(first.cells) if looks_numeric(cell)}
    counted = [str(number) for number in range(max(len(numbers), _vector_size(signature)))]
    # pandas numbers the columns that have no names, and they may have been sorted since.
    in_order = list(numbers.values()) == counted
    if not in_order and (len(counted) < 3 or sorted(numbers.values()) != sorted(counted)):
        return True
    cells = [row[at] for row in rows for at in numbers if at < len(row) and looks_numeric(row[at])]
    whole = all(cell.strip().lstrip("+-").isdecimal() for cell in cells)
    indexed = not first.cells[0].strip() and all(row[0].strip() for row in rows)
    if in_order and (indexed or not whole):
        return False
    if whole and not in_order:
        return True
    raise BadRequest(
        f"line {first.start + 1} has the numbers from 0 to {len(counted) - 1}, so it may be a "
        "header or a row; give the file a header of names"
    )
