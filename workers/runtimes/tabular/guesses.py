"""Finds rows that a table model answers, and from those what its columns hold and may lack.

A fitted model keeps no datatypes, and its owner's code can do anything with a column. So the model
is tried with values of each kind. Where that leaves a column in doubt, registration asks for an
example, since a wrong guess would refuse the data that the model was trained on.
"""

import gc
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, islice
from types import FrameType
from typing import Any, TypeAlias

import numpy as np

from batchline.core.config.version_config import VersionConfig
from batchline.core.data.columns import TEXTS_OF_DTYPES
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import DTYPES, INTEGER_RANGES, Array, Datatype, Misfit, Tensors
from batchline.core.data.values import to_array
from workers.runtimes.tabular.features import is_raw

_MOST_TRIES = 2000
# The most columns of one step that are each tried alone.
_MOST_TRIED_ALONE = 100
_MOST_PAIRED = 16
_LIBRARIES = {
    *sys.stdlib_module_names, "batchline", "dateutil", "joblib", "lightgbm", "narwhals", "numpy",
    "pandas", "pyarrow", "scipy", "sklearn", "workers", "xgboost",
}  # fmt: skip
_NAMES_A_DATE = re.compile(r"(?<![a-z])date(?![a-z])|datetime|timestamp", re.IGNORECASE)


@dataclass(frozen=True)
class Guess:
    """What a column may hold, with some such values as a caller would send them."""

    datatype: Datatype
    values: tuple[Any, ...]
    dtype: str | None = None
    zone: str | None = None

    def each(self) -> list["Guess"]:
        """Return a guess for each value, since only the first is ever sent."""
        return [replace(self, values=(value,)) for value in self.values]

    def fitted(self, spec: TensorSpec) -> "Guess | None":
        """Return the guess as values of a declared input, or None if they do not fit."""
        whole = self.datatype == "FP64" and spec.datatype in INTEGER_RANGES
        values = tuple(round(value) if whole else value for value in self.values)
        try:
            spec.fit_column(to_array(values, spec.datatype))
        except Misfit:
            return None
        return Guess(spec.datatype, values, spec.dtype, spec.zone)


Row: TypeAlias = dict[str, Guess]

NUMBERS = [Guess("FP64", values) for values in ((1, 2, 1.7e9), (0, 1), (2000, 50))]
TEXT = Guess("STRING", ("hello", "good day"))
BOOLEAN = Guess("BOOL", (True, False))
_DATES = ("2024-03-01T10:30:00", "2021-08-21T18:45:10")
_DIGITS = Guess("STRING", ("1", "2", "2000"))
_DATETIME = Guess("DATETIME", _DATES)
ANYTHING = [
    NUMBERS[0],
    TEXT,
    _DATETIME,
    Guess("STRING", _DATES),
    Guess("DATETIME", tuple(f"{date}Z" for date in _DATES)),
    BOOLEAN,
    Guess("INT64", (1, 2)),
    Guess("STRING", ("PT1H", "P2DT30M"), "timedelta64[ns]"),
    *NUMBERS[1:],
]


class RowSearch:
    """Looks for a row that a model answers, among each column's `options`, likeliest first.

    `call` gives the model a row's first values, and returns arrays that show what it made of them.
    A column that the row lacks is left out of the frame.
    """

    def __init__(
        self, call: Callable[[Row], Sequence[Any]], options: Mapping[str, Sequence[Guess]]
    ) -> None:
        self._call, self._options = call, options
        self.row: Row = {name: guesses[0] for name, guesses in options.items()}
        # Why the model refused the best row so far.
        self.error: Exception | None = None

    def find(self) -> bool:
        """Change the row for as long as that gets the model further. Return whether it answers."""
        best, self.error = self._progress(self.row)
        tries = _MOST_TRIES
        while self.error:
            for change in islice(self._changes(), tries):
                tries -= 1
                progress, error = self._progress(self.row | change)
                if not error or progress > best:
                    best, self.error, self.row = progress, error, self.row | change
                    break
            else:
                return False
        return True

    def second_row(self) -> Row | None:
        """Return a row with other values, if the model answers it."""
        row = {name: guess.each()[:2][-1] for name, guess in self.row.items()}
        return row if self._trace(row) is not None else None

    def settle(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """Decide what these columns hold. Return those that are unused, and those in doubt."""
        unused, in_doubt = [], []
        if len(names) > _MOST_TRIED_ALONE:
            # So wide a table is one of numbers, unless the model takes text in all that are left.
            left = [name for name in names if self.row[name].datatype == "FP64"]
            return [], left if self._trace(self.row | dict.fromkeys(left, TEXT)) else []
        for name in names:
            taken = [
                guess for guess in self._options[name] if self._trace({**self.row, name: guess})
            ]
            if len(taken) == len(self._options[name]) and self._is_unused(name):
                unused.append(name)
            elif guess := self._choose(name, taken):
                self.row[name] = guess
            else:
                in_doubt.append(name)
        return unused, in_doubt

    def numerals(self, names: Sequence[str]) -> list[str]:
        """Return the columns of numbers that may have been text, which the model converts."""
        usual, found = self._trace(self.row), []
        for name in names if usual and len(names) <= _MOST_TRIED_ALONE else ():
            if self.row[name].datatype == "FP64":
                text = Guess("STRING", (f"{self.row[name].values[0]:.17g}",))
                given = self._trace({**self.row, name: text})
                found += [name] if given and usual and same(given, usual) else []
        return found

    def _choose(self, name: str, taken: Sequence[Guess]) -> Guess | None:
        """Return the one kind that a column can have had, of those that the model takes."""
        texts = [guess for guess in taken if guess.datatype == "STRING" and not guess.dtype]
        numbers = [guess for guess in taken if guess.datatype == "FP64"]
        if texts and (numbers := numbers or [g for g in taken if g.datatype == "INT64"]):
            # Code that takes any text may turn digits into numbers, and the rest into gaps.
            digits = [_DIGITS] if TEXT in texts else []
            texts = [guess for guess in (*texts, *digits) if self._matters(name, guess)]
            numbers = [guess for guess in numbers if self._matters(name, guess)]
            if bool(texts) == bool(numbers):
                return None
        if texts:
            return None if any(self._were_numbers(name, guess) for guess in texts) else texts[0]
        if numbers:
            dates = _DATETIME in taken and (_NAMES_A_DATE.search(name) or self._is_vast(name))
            return None if dates else numbers[0]
        return taken[0] if len({(guess.datatype, guess.dtype) for guess in taken}) == 1 else None

    def _matters(self, name: str, guess: Guess) -> bool:
        """Return whether the model tells values of this kind apart, or from an unknown one."""
        tried = guess.each() if len(guess.values) > 1 else [guess, TEXT]
        first, *others = (self._trace({**self.row, name: each}) for each in tried)
        return any(first and other and not same(first, other) for other in others)

    def _is_vast(self, name: str) -> bool:
        """Return whether a column's numbers only count when they are as large as those of times."""
        small, large = (self._trace({**self.row, name: Guess("FP64", (n,))}) for n in (1, 1000))
        with suppress(TypeError, ValueError):
            pairs = zip(small or (), large or (), strict=True)
            alike = all(_close(_dense(a), _dense(b)) for a, b in pairs)
            return alike and self._matters(name, _DATETIME)
        return False

    def _were_numbers(self, name: str, text: Guess) -> bool:
        """Return whether the model's own code may have made this text of a number or a boolean."""
        value = text.values[0]
        if value in ("True", "False"):
            twin = Guess("BOOL", (value == "True",))
        elif re.fullmatch(r"-?\d{1,18}(\.\d+)?", value):
            twin = Guess("FP64", (float(value),)) if "." in value else Guess("INT64", (int(value),))
        else:
            return False
        as_text, as_twin = (self._trace({**self.row, name: guess}) for guess in (text, twin))
        return bool(as_text and as_twin and same(as_text, as_twin))

    def _is_unused(self, name: str) -> bool:
        without = self._trace({other: guess for other, guess in self.row.items() if other != name})
        return bool(without) and not any(self._matters(name, g) for g in self._options[name])

    def _changes(self) -> Iterator[Row]:
        """Yield changes to one column, then to all that can take a kind, then to pairs of dates."""
        singles = [(name, g) for name, guesses in self._options.items() for g in guesses]
        singles.sort(key=lambda pair: self._options[pair[0]].index(pair[1]))
        by_values: dict[tuple[Any, ...], Row] = {}
        for name, guess in singles:
            by_values.setdefault((guess.datatype, guess.values), {})[name] = guess
        together = [change for change in by_values.values() if len(change) > 1]
        alone = ({name: guess} for name, guess in singles if guess != self.row[name])
        if len(self.row) > _MOST_TRIED_ALONE:
            yield from together
        yield from alone
        yield from together
        for change in together:
            if len(change) <= _MOST_PAIRED and _DATETIME in change.values():
                yield from (dict.fromkeys(pair, _DATETIME) for pair in combinations(change, 2))

    def _trace(self, row: Row) -> Sequence[Any] | None:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._call(row)
        return None

    def _progress(self, row: Row) -> tuple[tuple[int, int], Exception | None]:
        """Return how far the model gets with a row, and what it raises, if anything.

        The measure is the lines of its owner's code and the steps that began, and then the place
        within the last line.
        """
        count = 0

        def trace(frame: FrameType, event: str, _: object) -> Any:
            nonlocal count
            own = _is_own(frame)
            began = event == "call" and frame.f_code.co_name in ("transform", "predict")
            count += began or (own and event == "line")
            return trace if own else None

        usual, collects = sys.gettrace(), gc.isenabled()
        # A collection runs other code at random, whose lines would count too.
        gc.disable()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                sys.settrace(trace)
                self._call(row)
        except Exception as error:
            sys.settrace(usual)
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            places = [frame.f_lasti for frame in frames if _is_own(frame)]
            return (count, places[-1] if places else 0), error
        finally:
            sys.settrace(usual)
            if collects:
                gc.enable()
        return (count, 0), None


def _is_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Return whether two lists of arrays are equal, with their missing values."""
    return [*map(_shown, left)] == [*map(_shown, right)]


def _shown(array: Any) -> str:
    return repr(_dense(array).tolist())


def _close(left: Array, right: Array) -> bool:
    # Beside the numbers, a step may pass on text.
    differs = left != right
    return bool(
        np.allclose(left[differs].astype(float), right[differs].astype(float), 0, 1e-5, True)
    )


def _dense(array: Any) -> Array:
    return np.asarray(array.toarray() if hasattr(array, "toarray") else array)


def as_batch(row: Row) -> Tensors:
    """Return a batch of one item, with each column's first value. None is a missing one."""
    return {
        name: np.ma.MaskedArray(np.zeros(1, DTYPES[guess.datatype]), True)
        if guess.values[0] is None
        else to_array(guess.values[:1], guess.datatype)
        for name, guess in row.items()
    }


def may_be_missing(
    predict: Callable[[Tensors], object], trial: Tensors, groups: Iterable[Sequence[str]]
) -> set[str]:
    """Return the columns without which a model still answers `trial`. Each group is tried whole."""

    def answers_without(*names: str) -> bool:
        gaps: Tensors = {name: np.ma.MaskedArray(trial[name], True) for name in names}
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            predict(trial | gaps)
            return True
        return False

    found: set[str] = set()
    for names in groups:
        if answers_without(*names):
            found.update(names)
        elif 1 < len(names) <= _MOST_TRIED_ALONE:
            found.update(filter(answers_without, names))
    return found


def as_spec(name: str, guess: Guess) -> TensorSpec:
    return TensorSpec(name, guess.datatype, (), dtype=guess.dtype, zone=guess.zone)


def options(spec: TensorSpec | None, known: Sequence[Guess]) -> list[Guess]:
    """Return values to try for a column, those `known` first. With a `spec`, all fit it."""
    if spec is None:
        return list(dict.fromkeys((*known, *ANYTHING)))
    listed = (spec.categories[0], spec.categories[-1]) if spec.categories else ()
    bounds = tuple(bound for bound in (spec.min, spec.max) if bound is not None)
    texts = TEXTS_OF_DTYPES.get((spec.dtype or "").partition("[")[0])
    tried = [*known, Guess(spec.datatype, listed)]
    tried += [Guess("STRING", texts)] if texts else [*ANYTHING, _DIGITS, Guess("FP64", bounds)]
    fitting = (guess.fitted(spec) for guess in tried if guess.values)
    return list(dict.fromkeys(filter(None, fitting))) or [Guess("BYTES", (b"a",))]


def real_rows(config: VersionConfig) -> list[dict[str, Any]]:
    """Return the examples' inputs by the model's names. They may be private training rows."""
    in_model = {spec.name: spec.model_name for spec in config.signature.inputs}
    examples = config.examples if is_raw(config) else ()
    return [{in_model.get(name, name): cell for name, cell in e.inputs.items()} for e in examples]


def shown_options(
    name: str, rows: Sequence[Mapping[str, Any]], spec: TensorSpec | None
) -> list[Guess]:
    """Return what a column may hold, going by the values that real rows have in it."""
    cells = [row.get(name) for row in rows]
    values = tuple(c for c in cells if isinstance(c, int | float | str) and c not in ("NaN", "NaT"))
    datatypes: tuple[Datatype, ...] = ("BOOL", "FP64", "STRING", "DATETIME")
    specs = [spec] if spec else [TensorSpec(name, datatype, ()) for datatype in datatypes]
    return [guess for s in specs if values and (guess := Guess(s.datatype, values).fitted(s))]
