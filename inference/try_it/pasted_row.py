"""Reads one row that was copied from a CSV file or a spreadsheet, with or without its header."""

import csv
import io
import re
from collections.abc import Sequence

from batchline.core.data.checks import listed
from batchline.core.data.columns import NA_VALUES, folded
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import TEXTS
from batchline.core.errors import InvalidInput

MAX_CHARACTERS = 2**20
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(?:[eE][+-]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def read_row(text: str, specs: Sequence[TensorSpec], path: str) -> list[str]:
    """Return a cell for each input, or for each element of the one vector in `specs`.

    A header picks the cells by name, and other columns are then left out. A missing value is "".
    """
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"a row holds at most {MAX_CHARACTERS:,} characters", path)
    vector = specs[0] if specs[0].shape else None
    names = list(vector.columns) if vector else [spec.name for spec in specs]
    width = vector.shape[0] if vector else len(specs)
    delimiter, rows = _split(text.lstrip("\ufeff"), width, path)
    header = [folded(cell) for cell in rows[0]]
    named = bool(set(header) & set(map(folded, names)))
    named &= len(rows) > 1
    # A vector with no names of its own takes the cells in order, under any header.
    has_header = named or (len(rows) > 1 and not names and not _has_number(header))
    if len(rows) != 1 + has_header:
        raise InvalidInput("paste one row, alone or below a header that names the inputs", path)
    cells = rows[-1]
    if has_header and len(cells) != len(header):
        raise InvalidInput(f"the header has {len(header)} cells, and the row {len(cells)}", path)
    if named:
        needed = names if vector else [spec.name for spec in specs if spec.required]
        if missing := [name for name in needed if folded(name) not in header]:
            raise InvalidInput(f"the header lacks {listed(missing)}", path)
        by_name = dict(zip(header, cells, strict=True))
        cells = [by_name.get(folded(name), "") for name in names]
    elif width not in (-1, len(cells)):
        advice = "; with its header above it, a row may have others too" if names else ""
        raise InvalidInput(f"expected {width} cells, got {len(cells)}{advice}", path)
    return [_cell(cell, vector or specs[at], delimiter) for at, cell in enumerate(cells)]


def _split(text: str, width: int, path: str) -> tuple[str, list[list[str]]]:
    """Return the delimiter, and the rows. A comma comes last, as it may be a decimal mark."""
    splits = {}
    for delimiter in "\t;,":
        try:
            rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            splits[delimiter] = [row for row in rows if row] or [[]]
        except csv.Error as error:
            raise InvalidInput(f"this is not a row: {error}", path) from None
    fitting = [d for d, rows in splits.items() if len(rows[0]) == width]
    dividing = [d for d, rows in splits.items() if len(rows[0]) > 1]
    # One semicolon in a text does not make the delimiter, but a tab always does.
    delimiter = next(iter([*(d for d in dividing if d == "\t"), *fitting, *dividing]), ",")
    return delimiter, splits[delimiter]


def _has_number(cells: Sequence[str]) -> bool:
    return any(re.fullmatch(r"[+-]?[\d_,]+", cell) for cell in cells)


def _cell(cell: str, spec: TensorSpec, delimiter: str) -> str:
    """Return a cell as its field takes it. What is in doubt stays, for the checks to refuse."""
    bare = cell.strip()
    if bare in NA_VALUES and bare not in spec.not_missing and spec.nullable:
        return ""
    if spec.datatype in TEXTS:
        return cell
    if bare.lower() in ("true", "false"):
        return bare.lower()
    if spec.datatype == "BOOL":
        return {"1": "true", "0": "false"}.get(bare, bare)
    in_doubt = delimiter != ";" and _MAY_BE_THOUSANDS.fullmatch(bare)
    return bare.replace(",", ".") if _DECIMAL_COMMA.fullmatch(bare) and not in_doubt else bare
