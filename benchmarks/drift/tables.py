"""The tables whose windows are judged: a made-up one with every kind of column, and a real one."""

from collections.abc import Callable
from typing import Any

import numpy as np

# For each column: draws values, with the mean raised by that many standard deviations if the kind
# of column cannot simply be added to.
_Draw = Callable[[np.random.Generator, int, float], Any]


def _binary(rate: float) -> _Draw:
    return lambda rng, n, up: rng.random(n) < rate + up * (rate * (1 - rate)) ** 0.5


def _counts(mean: float) -> _Draw:
    return lambda rng, n, up: rng.poisson(mean + up * mean**0.5, n)


def _mostly_zero(rate: float) -> _Draw:
    deviation = (2 * rate - rate**2) ** 0.5
    return lambda rng, n, up: rng.exponential(size=n) * (rng.random(n) < rate + up * deviation)


def _categories(count: int, power: float) -> Callable[[np.random.Generator, int], Any]:
    names = np.array([f"c{at:05}" for at in range(count)], object)
    weights = np.arange(1.0, count + 1) ** -power
    return lambda rng, n: rng.choice(names, n, p=weights / weights.sum())


_RAISED: dict[str, _Draw] = {
    "binary": _binary(0.5),
    "binary, 5% true": _binary(0.05),
    "counts": _counts(4),
    "rare counts": _counts(0.2),
    "mostly zero": _mostly_zero(0.1),
}
_PLAIN: dict[str, Callable[[np.random.Generator, int], Any]] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "uniform": lambda rng, n: rng.random(n),
    "exponential": lambda rng, n: rng.exponential(size=n),
    "log-normal": lambda rng, n: rng.lognormal(0, 1.5, n),
    "Student's t, 3": lambda rng, n: rng.standard_t(3, n),
    "Pareto": lambda rng, n: rng.pareto(2.5, n),
    "two peaks": lambda rng, n: rng.normal(size=n) + 5 * (rng.random(n) < 0.3),
    "FP32 tenths": lambda rng, n: rng.normal(5, 1, n).round(1).astype(np.float32),
    "whole prices": lambda rng, n: rng.lognormal(11, 0.7, n).astype(np.int64),
    "30% gaps": lambda rng, n: np.where(rng.random(n) < 0.3, np.nan, rng.normal(size=n)),
    "3 categories": _categories(3, 1),
    "20 categories": _categories(20, 0),
    "500 categories": _categories(500, 0),
    "20,000 categories": _categories(20_000, 1),
    "texts": lambda rng, n: np.array(
        [f"{rng.integers(10**9)} " + "word " * k for k in rng.geometric(0.1, n)], object
    ),
}


class MadeUp:
    """Draws new rows from fixed distributions."""

    name = "made up"

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def draw(self, rows: int, raised: str = "") -> dict[str, Any]:
        """Return a table, in which the column `raised` has moved by half a standard deviation."""
        rng = self._rng
        table = {name: draw(rng, rows) for name, draw in _PLAIN.items()}
        table |= {name: draw(rng, rows, 0.5 * (name == raised)) for name, draw in _RAISED.items()}
        if raised in _PLAIN:
            table[raised] = _added_to(table[raised], _PLAIN[raised](rng, 20_000))
        return table


class Flights:
    """Draws rows from 2013's 336,776 flights from New York."""

    name = "flights"

    def __init__(self) -> None:
        from tests.support.real_tables import _flights

        frame = _flights().drop(columns=["year", "time_hour"])
        frame = frame.assign(
            speed=frame["distance"] / frame["air_time"] * 60,
            route=frame["origin"] + "-" + frame["dest"],
            wait=frame["dep_delay"].clip(lower=0),
        )
        self._rng = np.random.default_rng(0)
        self._columns = {
            name: cells.to_numpy()
            if cells.dtype.kind in "if"
            else cells.to_numpy(object, na_value=None)
            for name, cells in frame.items()
        }

    def draw(self, rows: int, raised: str = "") -> dict[str, Any]:
        taken = self._rng.integers(len(self._columns["speed"]), size=rows)
        table = {name: cells[taken] for name, cells in self._columns.items()}
        if raised:
            table[raised] = _added_to(table[raised], self._columns[raised])
        return table


def _added_to(values: Any, population: Any) -> Any:
    moved = values + np.nanstd(population) / 2
    if values.dtype.kind == "i":
        # Rounded at random, so that the mean moves by just that much.
        moved = np.floor(moved + np.random.default_rng(0).random(len(values)))
    return moved.astype(values.dtype)
