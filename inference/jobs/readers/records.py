"""Splits CSV text into records, and writes each as plain CSV of the table's width."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from itertools import islice, repeat
from pathlib import Path
from typing import IO

from batchline.core.data.columns import MAX_COLUMNS
from batchline.core.errors import BadRequest, TooLarge

MAX_ROW_BYTES = 2**24
# Short rows are padded, so a small file with a wide header could become a huge table.
_MAX_PADDING = 2**24
# How much text is tried as a run of plain lines, which need no Python code for each line.
_RUN_CHARACTERS = 2**15
SPACES = " \u00a0"

csv.field_size_limit(MAX_ROW_BYTES)


@dataclass(frozen=True)
class Dialect:
    """The layout of a CSV file's records. `headed` says whether the file has a header."""

    delimiter: str
    # How many cells a row has. Those after the first `named` follow a delimiter that ends each row.
    width: int
    named: int
    # Whether the spaces around cells are only there for the eye, as in `town, price`.
    spaced: bool
    headed: bool

    @property
    def blank(self) -> str:
        """The characters of a line that holds no value."""
        return f"{self.delimiter} \t\r\n"


def open_text(path: Path) -> IO[str]:
    return path.open(encoding="utf-8-sig", newline="")


class LineReader:
    """Reads a file's lines, and refuses a record that is longer than the limit."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        # Lines that have been read from the file and not yet returned, the last one first.
        self._ahead: list[str] = []
        self.count = 0
        self._first = self._size = 0

    def start(self) -> str:
        """Return the first line of the next record, or "" at the end of the file."""
        self._first, self._size = self.count + 1, 0
        return self._read("use Parquet or JSON Lines")

    def plain_run(self, dialect: Dialect) -> list[str]:
        """Return many lines if each is a full, unquoted record; otherwise keep them for `start`."""
        if self._ahead:
            return []
        lines = StringIO(self._file.read(_RUN_CHARACTERS), newline="").readlines()
        if lines and not lines[-1].endswith("\n") and (rest := self._next_line()):
            if lines[-1].endswith("\r") and rest != "\n":
                lines.append(rest)
            else:
                lines[-1] += rest
        if (
            sum(map(len, lines)) < MAX_ROW_BYTES // 4
            and '"' not in "".join(lines)
            and set(map(str.count, lines, repeat(dialect.delimiter))) == {dialect.width - 1}
            and all(map(str.strip, lines, repeat(dialect.blank)))
        ):
            self.count += len(lines)
            return lines
        self._ahead = lines[::-1]
        return []

    def more(self) -> str:
        """Return the next line of a record that has an open quote."""
        if not (line := self._read("a quote may be left open")):
            raise self.unclosed()
        return line

    def unclosed(self) -> BadRequest:
        return BadRequest(
            f"line {self._first}: a quote is not closed at the end of its cell; "
            'inside quotes, write " as ""'
        )

    def _next_line(self) -> str:
        return self._ahead.pop() if self._ahead else self._file.readline(MAX_ROW_BYTES + 1)

    def _read(self, advice: str) -> str:
        line = self._next_line()
        self.count += 1
        self._size += len(line) if line.isascii() else len(line.encode())
        if self._size > MAX_ROW_BYTES:
            raise TooLarge(
                f"line {self._first}: the row is longer than {MAX_ROW_BYTES} bytes; {advice}"
            )
        return line


def records(
    path: Path, skip: int, dialect: Dialect, takes_text: bool
) -> Iterator[tuple[list[str], str | None]]:
    """Yield the records after `skip` lines as plain CSV, several at a time where they are usual.

    An empty record comes alone, as "". So does a ragged one, with its fault.

    A ragged record is cut or padded, so that its id and its kept cells still show. With
    `takes_text`, even an empty cell too many is a fault, since a text's comma may have caused it.
    """
    delimiter, width, named = dialect.delimiter, dialect.width, dialect.named
    blank, usual = dialect.blank, not dialect.spaced and named == width
    expected = f"the header has {named}" if dialect.headed else f"the table has {named} columns"
    padding_left = _MAX_PADDING + path.stat().st_size
    with open_text(path) as file:
        lines = LineReader(file)
        for _ in range(skip):
            lines.start()
        while True:
            if usual and (run := lines.plain_run(dialect)):
                yield run, None
                continue
            if not (line := lines.start()):
                return
            if usual and '"' not in line and line.count(delimiter) == width - 1:
                yield [line if line.strip(blank) else ""], None
                continue
            cells, is_plain = _split(line, lines, dialect)
            if len(cells) > MAX_COLUMNS:
                raise TooLarge(f"line {lines.count}: the row has more than {MAX_COLUMNS} cells")
            # "" is how a lone empty cell is written, to tell it from an empty line.
            if not any(map(str.strip, cells)) and not (width == 1 and line.startswith('""')):
                yield [""], None
                continue
            fault = None
            beyond = len(cells) > width and takes_text
            if len(cells) < named or beyond or any(map(str.strip, cells[named:])):
                fault = f"the row has {len(cells)} cells; {expected}"
            if (padding_left := padding_left - max(width - len(cells), 0)) < 0:
                raise BadRequest(f"line {lines.count}: {fault}, and too many rows are as short")
            yield [line if is_plain and len(cells) == width else _joined(cells, dialect)], fault


def _split(line: str, lines: LineReader, dialect: Dialect) -> tuple[list[str], bool]:
    """Return a record's cells, and whether its first line is all of it and is plain CSV.

    It stops at the first cell that is over the limit.
    """
    if '"' not in line:
        cells = line.rstrip("\r\n").split(dialect.delimiter, MAX_COLUMNS)
        if dialect.spaced:
            return [cell.strip(SPACES) for cell in cells], False
        return cells, True
    if not dialect.spaced and line.count(dialect.delimiter) < MAX_COLUMNS:
        try:
            return next(csv.reader([line], delimiter=dialect.delimiter, strict=True)), True
        except csv.Error:
            pass
    return [*islice(_cells(line, lines, dialect), MAX_COLUMNS + 1)], False


def _cells(line: str, lines: LineReader, dialect: Dialect) -> Iterator[str]:
    """Split a record in which a cell spans lines, or only begins with quotes, which then stay."""
    at = 0
    while True:
        while dialect.spaced and line.startswith(tuple(SPACES), at):
            at += 1
        start, first, quoted = at, lines.count, None
        if line.startswith('"', at):
            quoted, line, at = _quoted(line, at + 1, lines)
        end = line.find(dialect.delimiter, at)
        stop = len(line.rstrip("\r\n")) if end < 0 else end
        if quoted is not None and not line[at:stop].strip():
            yield quoted
        elif lines.count > first:
            raise lines.unclosed()
        else:
            yield line[start:stop].rstrip(SPACES) if dialect.spaced else line[start:stop]
        if end < 0:
            return
        at = end + 1


def _quoted(line: str, at: int, lines: LineReader) -> tuple[str, str, int]:
    """Read from `at` to the closing quote. Return the text, and the line and place after it."""
    pieces, start = [], at
    while (end := line.find('"', at)) < 0 or line.startswith('""', end):
        if end < 0:
            pieces.append(line[start:])
            line, start, at = lines.more(), 0, 0
        else:
            at = end + 2
    return "".join([*pieces, line[start:end]]).replace('""', '"'), line, end + 1


def _joined(cells: list[str], dialect: Dialect) -> str:
    quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells[: dialect.width]]
    return dialect.delimiter.join(quoted) + dialect.delimiter * (dialect.width - len(quoted)) + "\n"
