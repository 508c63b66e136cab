"""Defines how a table's column names and cells are read, in a file or in a DataFrame."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_lowercase

from batchline.core.errors import TooLarge

MAX_COLUMNS = 2**16
# The cells that `pandas.read_csv` takes as missing.
NA_VALUES = frozenset({
    "", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None",
    "NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN",
})  # fmt: skip

# Two texts that stand for values of each such dtype, by the start of its name.
TEXTS_OF_DTYPES = {
    "timedelta64": ("PT1H", "P2DT30M"),
    "duration": ("PT1H", "P2DT30M"),
    "time": ("10:30:00", "18:45:10"),
    "period": ("2024-03-01", "2023-08-20"),
    "interval": ("(0, 1]", "(1, 2]"),
}

# What pandas calls its index, once that has been saved to a file.
_INDEX = re.compile(r"|unnamed:_\d+(_\d+)?|__index_level_\d+__")
_GAP = re.compile(r"[\s.]")
_NUMBERED = re.compile(r"(\D*)([0-9]{1,7})(\D*)")


def check_width(count: int) -> None:
    """Raise TooLarge if a table has too many columns."""
    if count > MAX_COLUMNS:
        raise TooLarge(
            f"the table has more than {MAX_COLUMNS} columns; hold a long vector in one, as a list"
        )


def folded(name: str) -> str:
    """Return a name as it is compared: letter case is ignored, and a space or a point is `_`."""
    return _GAP.sub("_", unicodedata.normalize("NFC", name).strip().casefold())


def is_index(name: str) -> bool:
    """Return whether a column is the index that pandas saved, going by its name."""
    return bool(_INDEX.fullmatch(folded(name)))


def only_count(names: Sequence[str]) -> bool:
    """Return whether names only give their positions, as `0,1,2`, `f1,f2` and `a,b,c` do."""
    names = [folded(name) for name in names]
    if names in ([*ascii_lowercase[: len(names)]], [*"xyz"[: len(names)]]):
        return True
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len({(match[1], match[3]) for match in found}) != 1:
        return False
    return any([int(m[2]) for m in found] == [*range(at, at + len(names))] for at in (0, 1))
