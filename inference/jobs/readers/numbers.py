"""Numbers and booleans that a file holds as text."""

import re
from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.core.errors import BadRequest
from batchline.core.tensors import FLOATS, INTEGER_RANGES, Array, Misfit

_NUMBER = r"[+-]?([0-9]+{0}?[0-9]*|{0}[0-9]+)([eE][+-]?[0-9]{{1,4}})?"
_PATTERNS = {mark: _NUMBER.format(f"[{mark}]") for mark in ".,"}
_LOOKS_NUMERIC = re.compile(r"[+-]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?")
# 1,234 and 1.234 are each a thousand in some countries, and little more than one in others.
_GROUPED = r"^[+-]?[1-9][0-9]{{0,2}}[{0}][0-9]{{3}}$"
_CODE = re.compile(r"0[0-9]+")
_NON_FINITE = re.compile(r"[+-]?(nan|inf|infinity)")
_ABSENT = frozenset({"", "na", "n/a", "#n/a", "null", "none"})
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def looks_numeric(cell: str) -> bool:
    cell = cell.strip()
    return bool(_LOOKS_NUMERIC.fullmatch(cell) or _NON_FINITE.fullmatch(cell.lower()))


def numeric_share(cells: Iterable[str]) -> float:
    """Among the cells that hold anything. A column of codes such as 007 hardly counts."""
    given = [cell.strip() for cell in cells if cell.strip().lower() not in _ABSENT]
    share = sum(map(looks_numeric, given)) / len(given) if given else 0
    return share / 4 if any(map(_CODE.fullmatch, given)) else share


def read_column(texts: pa.Array, datatype: str, mark: str) -> tuple[Array, Array]:
    """The plainly written cells' values, and a mask of the others, which `read_cell` takes."""
    texts = pc.utf8_trim_whitespace(texts)
    if datatype == "BOOL":
        found = pc.index_in(pc.utf8_lower(texts), pa.array(_BOOLEANS))
        values = pa.array(_BOOLEANS.values()).take(found.fill_null(0))
        return _array(values), _array(found.is_null())
    floats = datatype in FLOATS
    pattern = _PATTERNS[mark] if floats else "-?[0-9]{1,18}"
    plain = pc.match_substring_regex(texts, f"^{pattern}$").fill_null(False)
    texts = pc.if_else(plain, texts, "0")
    if floats and mark == ",":
        texts = pc.replace_substring(texts, ",", ".")
    values = _array(texts.cast(pa.float64() if floats else pa.int64()))
    # A number that is too large for a double has become infinite.
    return values, ~_array(plain) | np.isinf(values)


def read_cell(cell: str, datatype: str, mark: str) -> bool | float | Decimal | None:
    """The exact value, or None for an empty cell. Raises Misfit."""
    text = cell.strip().lower()
    if text in _ABSENT:
        return None
    if datatype == "BOOL" and text in _BOOLEANS:
        return _BOOLEANS[text]
    if datatype in FLOATS and _NON_FINITE.fullmatch(text):
        return float(text)
    shown = f"expected {datatype}, got {cell.strip()[:40]!r}"
    if datatype == "BOOL" or not re.fullmatch(_PATTERNS[mark], text):
        hint = f"; the decimal mark is {mark!r}, and digits may not be grouped"
        raise Misfit(shown + (hint if looks_numeric(text) and datatype != "BOOL" else ""))
    number = Decimal(text.replace(",", "."))
    if datatype in INTEGER_RANGES and int(number.as_tuple().exponent) > 0 and abs(number) >= 1e11:
        raise Misfit(f"{shown}, which a spreadsheet has rounded; save the column as text")
    return number


class DecimalMark:
    """Finds a file's decimal mark, from the first cells that can be read in only one way."""

    def __init__(self, given: str | None, delimiter: str) -> None:
        self.mark = given
        # Files with semicolons come from where a point groups thousands.
        self._suspects = ",." if delimiter == ";" else ","
        self._unclear: tuple[str, int, str] | None = None

    def observe(self, columns: Iterable[tuple[str, pa.Array]], first_row: int) -> None:
        if self.mark:
            return
        clear = dict.fromkeys(".,", 0)
        for name, column in columns:
            texts = pc.utf8_trim_whitespace(column)
            for mark in clear:
                marked = _array(pc.match_substring(texts, mark))
                if not marked.any():
                    continue
                number = _array(pc.match_substring_regex(texts, f"^{_PATTERNS[mark]}$"))
                grouped = _array(pc.match_substring_regex(texts, _GROUPED.format(mark)))
                clear[mark] += int((marked & number & ~grouped).sum())
                if grouped.any() and mark in self._suspects and not self._unclear:
                    at = int(grouped.argmax())
                    self._unclear = name, first_row + at, texts[at].as_py()
        if any(clear.values()):
            self.mark = max(clear, key=clear.__getitem__)

    def decide(self) -> str:
        if self.mark is None and self._unclear:
            name, row, text = self._unclear
            raise BadRequest(
                f"row {row}, column {name[:40]}: {text} may have a decimal mark or a thousands "
                "separator, and no other cell shows which; set the option `decimal` to , or ."
            )
        return self.mark or "."


def _array(column: pa.Array) -> Array:
    values: Array = column.to_numpy(zero_copy_only=False)
    return values
