"""Judges windows of rows against the profile of an example, as a check of the log does."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from batchline.client.example.sampling import sample_example
from batchline.core.data.signature import Signature
from benchmarks.drift.tables import Flights, MadeUp
from inference.quality.drift.comparison import Comparison
from inference.quality.drift.profiles import ReferenceProfiles, of_sample

ROWS = 1000
_TAKEN = 0.2


class Found(NamedTuple):
    """Of the windows in which one column was changed, how many named it, by column."""

    named: Counter[str]
    tried: Counter[str]

    @property
    def share(self) -> float:
        return self.named.total() / self.tried.total()

    @property
    def worst(self) -> str:
        name = min(self.tried, key=lambda name: self.named[name] / self.tried[name])
        all_found = self.named == self.tried
        return "" if all_found else f" ({name}: {self.named[name]} of {self.tried[name]})"


class Windows:
    """Draws an example from a table, and then windows that are not among its rows."""

    def __init__(self, table: MadeUp | Flights, reference_rows: int) -> None:
        self._table = table
        self._example = table.draw(reference_rows)
        sample = sample_example(self._example, None, keep_rows=True)
        self._signature = Signature(tuple(replace(s, nullable=True) for s in sample.columns))
        self._reference = ReferenceProfiles(of_sample(sample, self._signature.inputs))
        self._texts = [name for name, cells in self._example.items() if cells.dtype == object]

    def false_alarms(self, count: int, from_example: bool) -> int:
        rng, size = np.random.default_rng(1), len(self._example[self._texts[0]])
        alarms = 0
        for _ in range(count):
            taken = rng.integers(size, size=ROWS)
            own = {name: cells[taken] for name, cells in self._example.items()}
            alarms += bool(self._drifted(own if from_example else self._table.draw(ROWS)))
        return alarms

    def moved(self, count: int) -> Found:
        """Move each numeric column in turn by half a standard deviation."""
        numbers = [name for name in self._example if name not in self._texts]
        names = (numbers[at % len(numbers)] for at in range(count))
        return self._found((name, self._table.draw(ROWS, name)) for name in names)

    def taken_over(self, count: int) -> Found:
        """Give a fifth of a column's rows to one category: a new one, or else the rarest."""

        def window(at: int) -> tuple[str, dict[str, Any]]:
            turn, which = divmod(at, len(self._texts))
            name, table = self._texts[which], self._table.draw(ROWS)
            known = Counter(filter(None, self._example[name])).most_common()
            short = [value for value, _ in known if len(value) < 50]
            table[name][: int(_TAKEN * ROWS)] = short[-1] if turn % 2 else "new"
            return name, table

        return self._found(map(window, range(count)))

    def _found(self, windows: Iterator[tuple[str, dict[str, Any]]]) -> Found:
        found = Found(Counter(), Counter())
        for name, window in windows:
            found.tried[name] += 1
            found.named[name] += self._drifted(window) == [name]
        return found

    def _drifted(self, window: dict[str, Any]) -> list[str]:
        comparison = Comparison(self._signature, self._reference)
        comparison.add(pa.table({f"input.{name}": cells for name, cells in window.items()}))
        return [column["name"] for column in comparison.judge() if column["drifted"]]
