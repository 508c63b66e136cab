"""Parses the numbers and booleans that a file holds as text, with either decimal mark."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.core.data.columns import NA_VALUES
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, INTEGER_RANGES, Array, Misfit
from batchline.core.errors import BadRequest

_NUMBER = r"[+-]?([0-9]+{0}?[0-9]*|{0}[0-9]+)([eE][+-]?[0-9]{{1,4}})?"
_PLAIN = {mark: _NUMBER.format(f"[{mark}]") for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}
# Besides the other mark, spaces of three widths and two apostrophes stand between groups of digits.
_SEPARATORS = " \u00a0\u202f\u2009'\u2019"
_MINUS = "\u2212"
_LOOKS_NUMERIC = re.compile(
    rf"[+{_MINUS}-]?[.,]?[0-9]([0-9.,]|[{_SEPARATORS}](?=[0-9]{{3}}))*([eE][+-]?[0-9]+)?"
)
# 1,234 and 1.234 are each a thousand in some countries, and little more than one in others.
_AMBIGUOUS = r"[+-]?[1-9][0-9]{{0,2}}[{0}][0-9]{{3}}"
_CODE = re.compile(r"0[0-9]+")
_NON_FINITE = re.compile(r"[+-]?(nan|inf|infinity)")
_ABSENT = frozenset(text.lower() for text in NA_VALUES)
BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
# How spreadsheets save them in German, French, Spanish, Italian, Portuguese and Dutch.
BOOLEANS |= dict.fromkeys(("wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"), True)
BOOLEANS |= dict.fromkeys(("falsch", "faux", "falso", "onwaar"), False)
# How pandas writes booleans that have become floats.
BOOLEANS |= {"1.0": True, "0.0": False}
_MAX_NUMBER_LENGTH = 2000


@dataclass(frozen=True)
class Notation:
    """The way in which a file writes numbers. `mark` is its decimal mark."""

    mark: str = "."
    # Whether the mark is beyond doubt, so that the other one can only separate thousands.
    is_sure: bool = False

    @cached_property
    def grouped(self) -> str:
        """Return the pattern of a number whose digits are in groups: of three, or as in India."""
        other = _OTHER_MARK[self.mark]
        wholes = [f"[0-9]{{0,2}}([{between}][0-9]{{3}})+" for between in (other, _SEPARATORS)]
        wholes += ["[0-9]?(,[0-9]{2})+,[0-9]{3}"] if other == "," else []
        return f"[+-]?[1-9]({'|'.join(wholes)})([{self.mark}][0-9]*)?"

    @property
    def separators(self) -> str:
        return f"[{_OTHER_MARK[self.mark]}{_SEPARATORS}]"

    @property
    def doubtful(self) -> str:
        """Return the pattern of a number whose one separator could also be a decimal mark."""
        return _AMBIGUOUS.format(_OTHER_MARK[self.mark])


def looks_numeric(cell: str) -> bool:
    cell = cell.strip()
    return len(cell) <= _MAX_NUMBER_LENGTH and bool(
        _LOOKS_NUMERIC.fullmatch(cell) or _NON_FINITE.fullmatch(cell.lower())
    )


def is_absent(cell: str) -> bool:
    return cell.strip().lower() in _ABSENT


def absent_cells(texts: pa.Array) -> Array:
    """Return a mask of the cells that mean no value, in a column of numbers, booleans or dates."""
    trimmed = pc.utf8_lower(pc.utf8_trim_whitespace(texts.fill_null("")))
    return _array(pc.is_in(trimmed, pa.array(_ABSENT)))


def numeric_share(cells: Iterable[str]) -> float:
    """Return the share of the non-empty cells that look like numbers.

    A column with codes such as 007, or with no value at all, gets a quarter of its share.
    """
    given = [cell.strip() for cell in cells if not is_absent(cell)]
    share = sum(map(looks_numeric, given)) / len(given) if given else 1
    return share / 4 if not given or any(map(_CODE.fullmatch, given)) else share


def read_column(texts: pa.Array, spec: TensorSpec, notation: Notation) -> tuple[Array, Array]:
    """Parse a column's plainly written cells at once.

    Return their values, and a mask of the other cells, which `read_cell` must parse.
    """
    texts = pc.utf8_trim_whitespace(texts)
    if spec.datatype == "BOOL" or spec.booleans:
        found = pc.index_in(pc.utf8_lower(texts), pa.array(BOOLEANS))
        truths = pa.array(BOOLEANS.values()).take(found)
        if spec.datatype == "BOOL":
            return _array(truths.fill_null(False)), _array(found.is_null())
        texts = pc.coalesce(truths.cast(pa.uint8()).cast(texts.type), texts)
    floats = spec.datatype in FLOATS
    pattern = _PLAIN[notation.mark] if floats else "-?[0-9]{1,18}"
    plain = _matches(texts, pattern)
    if not plain.all():
        if not floats:
            # pandas writes integers that have gaps as 3.0. Three zeros may be a thousand.
            texts = pc.replace_substring_regex(texts, f"^(-?[0-9]+)[{notation.mark}]00?$", r"\1")
        grouped = _matches(texts, notation.grouped)
        grouped &= notation.is_sure | ~_matches(texts, notation.doubtful)
        bare = pc.replace_substring_regex(texts, notation.separators, "")
        texts = pc.if_else(grouped, bare, texts)
        plain = _matches(texts, pattern)
    digits = pc.if_else(plain, texts, "0")
    if floats and notation.mark == ",":
        digits = pc.replace_substring(digits, ",", ".")
    values = _array(digits.cast(pa.float64() if floats else pa.int64()))
    # A number that is too large for a double has become infinite.
    unread = ~plain | np.isinf(values)
    if floats and spec.nullable and spec.default is None and unread.any():
        absent = absent_cells(texts)
        return np.where(absent, np.nan, values), unread & ~absent
    return values, unread


def read_cell(cell: str, spec: TensorSpec, notation: Notation) -> bool | float | Decimal | None:
    """Return one cell's exact value, or None if it is empty. Raise Misfit if it does not fit."""
    text, datatype = cell.strip().lower().replace(_MINUS, "-"), spec.datatype
    if datatype in FLOATS and _NON_FINITE.fullmatch(text):
        return float(text)
    if text in _ABSENT:
        return None
    if text in BOOLEANS and (datatype == "BOOL" or spec.booleans):
        return BOOLEANS[text] if datatype == "BOOL" else Decimal(BOOLEANS[text])
    shown = f"expected {datatype}, got {cell.strip()[:40]!r}"
    if datatype == "BOOL" or not looks_numeric(text):
        raise Misfit(shown)
    if re.fullmatch(notation.grouped, text):
        if not notation.is_sure and re.fullmatch(notation.doubtful, text):
            raise Misfit(
                f"{shown}, which may have a decimal mark or a thousands separator; "
                "set the option `decimal`"
            )
        text = re.sub(notation.separators, "", text)
    if not re.fullmatch(_PLAIN[notation.mark], text):
        raise Misfit(f"{shown}; the decimal mark is {notation.mark!r}")
    number = Decimal(text.replace(",", "."))
    if datatype in INTEGER_RANGES and int(number.as_tuple().exponent) > 0 and abs(number) >= 1e11:
        raise Misfit(f"{shown}, which a spreadsheet has rounded; save the column as text")
    return number


class NotationFinder:
    """Finds a file's decimal mark, from the first cells that can be read in only one way."""

    def __init__(self, given: str | None, delimiter: str, is_sheet: bool = False) -> None:
        # A sheet's own numbers say nothing about those that it holds as text.
        self._is_sheet = is_sheet
        self._given = self.mark = given
        self._delimiter = delimiter
        self._counts: Counter[str] = Counter()
        # Whether some cell can only have a thousands separator, as 1.234,5 and 1.234.567 do.
        self._groups = False
        # The marks that some cell can only be read with.
        self._shown: set[str] = set()
        # Files with semicolons come from where a point groups thousands.
        self._suspects = ",." if delimiter == ";" else ","
        self._unclear: tuple[str, int, str] | None = None

    def observe(self, columns: Iterable[tuple[str, pa.Array]], indexes: Array) -> None:
        if self._given or len(self._shown) > 1:
            return
        # Once the mark is known, only the other one is news.
        news = [mark.encode() for mark in ".," if mark != self.mark]
        marked = []
        for name, column in columns:
            data = bytes(column.buffers()[2] or b"")
            for mark in ".,":
                self._counts[mark] += data.count(mark.encode())
            if any(map(data.__contains__, news)):
                marked.append((name, column))
        if not marked:
            return
        # As one array, since Arrow compiles a pattern anew at each call.
        texts = pc.utf8_trim_whitespace(pa.concat_arrays([column for _, column in marked]))
        fits = {m: _matches(texts, f"{_PLAIN[m]}|{Notation(m).grouped}") for m in ".,"}
        clear = {m: int((fits[m] & ~fits[other]).sum()) for m, other in _OTHER_MARK.items()}
        for mark, other in _OTHER_MARK.items():
            has_other = _array(pc.match_substring(texts, other))
            self._groups |= bool((fits[mark] & ~fits[other] & has_other).any())
        unclear = _matches(texts, _AMBIGUOUS.format(self._suspects))
        if unclear.any() and not self._unclear:
            column, row = divmod(at := int(unclear.argmax()), len(indexes))
            self._unclear = marked[column][0], int(indexes[row]) + 1, texts[at].as_py()
        self._shown |= {mark for mark, count in clear.items() if count}
        if self._shown and not self.mark:
            self.mark = max(clear, key=clear.__getitem__)

    def decide(self) -> Notation:
        """Return the file's notation, or raise BadRequest if its numbers are ambiguous."""
        if self.mark is None and self._unclear:
            name, row, text = self._unclear
            raise BadRequest(
                f"row {row}, column {name[:40]}: {text} may have a decimal mark or a thousands "
                "separator, and no other cell shows which; set the option `decimal` to , or ."
            )
        mark = self.mark or "."
        return Notation(mark, bool(self._given) or (len(self._shown) == 1 and self._is_usual(mark)))

    def _is_usual(self, mark: str) -> bool:
        """Return whether the file as a whole uses this mark.

        One stray 2,5 must not turn 1.459 into 1459.
        """
        if self._is_sheet:
            return False
        if self._groups or (mark, self._delimiter) == (".", ","):
            return True
        if (mark, self._delimiter) in ((",", ","), (".", ";")):
            return False
        return 2 * self._counts[mark] >= self._counts[_OTHER_MARK[mark]]


def _matches(texts: pa.Array, pattern: str) -> Array:
    return _array(pc.match_substring_regex(texts, f"^({pattern})$").fill_null(False))


def _array(column: pa.Array) -> Array:
    values: Array = column.to_numpy(zero_copy_only=False)
    return values
