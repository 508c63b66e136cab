"""Makes up the items on which a converted model of a table could go wrong.

Those have each category, and the values on both sides of the trees' thresholds. A threshold is
mapped back to an input by bisection through the library's own preprocessing, whatever that is.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, INTEGER_RANGES, Array, Tensors
from workers.optimization.converters.tables.ensembles import Ensemble
from workers.optimization.interface import Inputs, Original
from workers.runtimes.tabular.features import Features, is_raw

# A model's trees, and what makes the matrix that reaches them from a batch's inputs.
TreeInputs = tuple[Ensemble, Callable[[Tensors], Array]]
# An input of numbers, and the place in it if it is a row.
Cell = tuple[TensorSpec, int | None]

_MOST_THRESHOLDS, _MOST_THRESHOLDS_A_CELL, _MOST_CELLS = 1500, 250, 300
_MOST_CATEGORIES = 100
_SIZES = 10.0 ** np.arange(-6, 18.5, 0.5)
_GRIDS = (np.concatenate([-_SIZES[::-1], [0], _SIZES]), _SIZES)
_HALVINGS = 56


def probing_items(
    original: Original,
    features: Features,
    known: Mapping[str, Sequence[Any]],
    trees: Callable[[], TreeInputs],
) -> list[Inputs]:
    """Return the items. `known` has each column's categories, by the model's name for it."""
    if not is_raw(original.version.config):
        return []
    specs = [spec for spec in original.version.signature.inputs if not spec.ignored]
    changes: list[tuple[Cell, Any]] = []
    for spec in specs:
        if not spec.shape:
            changes += [((spec, None), v) for v in _categories(known.get(spec.model_name, ()))]
    cells: list[Cell] = [
        (spec, at)
        for spec in specs
        if (spec.datatype in FLOATS or spec.datatype in INTEGER_RANGES)
        and not (spec.categorical or len(known.get(spec.model_name, ())))
        for at in (range(spec.shape[0]) if features.row else () if spec.shape else [None])
    ]
    changes += [(cell, None) for cell in cells[:_MOST_CELLS] if cell[0].nullable]
    # A model with no trees has no thresholds, and its own code may refuse made-up numbers.
    with suppress(Exception):
        changes += _at_thresholds(original.batches[0], _some(cells, _MOST_CELLS), *trees())
    items = [_changed(row, *change) for row, change in zip(cycle(original.rows), changes)]
    gaps = {spec.name: None for spec in specs if spec.nullable and not spec.shape}
    return [*items, {**original.rows[0], **gaps}]


def _categories(known: Sequence[Any]) -> list[Any]:
    """Return some of a column's categories and, if they are numbers, one that it never had."""
    plain = [value.item() if isinstance(value, np.generic) else value for value in known]
    plain = [value for value in plain if isinstance(value, str | int | float) and value == value]
    numbers = [value for value in plain if type(value) in (int, float)]
    return _some(plain, _MOST_CATEGORIES) + ([max(numbers) + 1] if numbers else [])


def _some(values: Sequence[Any], most: int) -> list[Any]:
    """Return at most so many of the values, evenly spread."""
    return [values[at] for at in np.linspace(0, len(values) - 1, min(most, len(values)), dtype=int)]


def _changed(row: Inputs, cell: Cell, value: Any) -> Inputs:
    spec, at = cell
    if at is not None:
        value = [*row[spec.name][:at], value, *row[spec.name][at + 1 :]]
    return {**row, spec.name: value}


def _at_thresholds(
    batch: Tensors, cells: list[Cell], ensemble: Ensemble, matrix_of: Callable[[Tensors], Array]
) -> Iterator[tuple[Cell, Any]]:
    def reached(values: Array) -> Array:
        """Return what reaches the trees for rows of the cells' values."""
        inputs = {name: array[[0] * len(values)] for name, array in batch.items()}
        for (spec, at), column in zip(cells, values.T, strict=True):
            if spec.datatype in INTEGER_RANGES:
                column = np.floor(column).astype(np.int64)
            if at is None:
                inputs[spec.model_name] = column.copy()
            else:
                rows = inputs[spec.model_name] = inputs[spec.model_name].astype(
                    np.float64, copy=False
                )
                rows[:, at] = column
        return matrix_of(inputs)

    targets = _targets(reached, len(cells), ensemble.thresholds())
    depth = max(map(len, targets.values()))
    # Each of those columns depends on one cell, so a row searches in all cells at once.
    features, limits = np.zeros((depth, len(cells)), int), np.full((depth, len(cells)), np.nan)
    for place, pairs in targets.items():
        features[: len(pairs), place], limits[: len(pairs), place] = zip(*pairs, strict=True)

    def at_most(values: Array) -> Array:
        if not ensemble.compares_single:
            return np.asarray(values <= limits)
        # XGBoost, which alone sums in FP32, tests whether a value is less.
        single = values.astype(np.float32)
        return np.asarray(single < limits if ensemble.sums_single else single <= limits)

    grid, table = _on_a_grid(reached, len(cells))
    sides = at_most(table[:, features])
    crossed = sides[1:] != sides[:-1]
    # A function such as a logarithm gives NaN for part of the grid.
    crossed &= ~np.isnan(table[1:, features] + table[:-1, features])
    step = crossed.argmax(axis=0)
    low, high = grid[step], grid[step + 1]
    side = np.take_along_axis(sides, step[np.newaxis], 0)[0]
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        stays = at_most(np.take_along_axis(reached(middle), features, 1)) == side
        low, high = np.where(stays, middle, low), np.where(stays, high, middle)
    for row, place in np.argwhere(crossed.any(axis=0)):
        cell = cells[place]
        yield from ((cell, value) for value in _around(cell[0], low[row, place], high[row, place]))


def _targets(
    reached: Callable[[Array], Array], count: int, thresholds: dict[int, Array]
) -> dict[int, list[tuple[int, float]]]:
    """Return each cell's columns and thresholds. A column that several cells move is left out."""
    table = reached(np.vstack([np.ones(count), 1 + 1e6 * np.eye(count)]))
    moved = (table[1:] != table[0]) & ~(np.isnan(table[1:]) & np.isnan(table[0]))
    targets: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for feature, values in thresholds.items():
        if len(places := np.flatnonzero(moved[:, feature])) == 1:
            targets[int(places[0])] += [(feature, value) for value in values.tolist()]
    most = min(max(_MOST_THRESHOLDS // len(targets), 1), _MOST_THRESHOLDS_A_CELL)
    return {place: _some(pairs, most) for place, pairs in targets.items()}


def _on_a_grid(reached: Callable[[Array], Array], count: int) -> tuple[Array, Array]:
    """Return values of every size, or else positive ones, and what reaches the trees for them."""
    with suppress(ValueError):
        return _GRIDS[0], reached(np.tile(_GRIDS[0][:, np.newaxis], count))
    return _GRIDS[1], reached(np.tile(_GRIDS[1][:, np.newaxis], count))


def _around(spec: TensorSpec, low: float, high: float) -> list[Any]:
    """Return the last value before a branch changes, the first after, and their like in FP32."""
    if spec.datatype in INTEGER_RANGES:
        return [int(np.floor(low)), int(np.floor(low)) + 1]
    single = np.float32(low)
    steps: list[Any] = [np.nextafter(single, np.float32(end)) for end in (-np.inf, np.inf)]
    return [float(value) for value in dict.fromkeys([low, high, float(single), *steps])]
