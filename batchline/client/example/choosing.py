"""Chooses the few rows of an example that are likeliest to show a server answering otherwise."""

from collections.abc import Iterator, Sequence

import numpy as np

from batchline.client.example.columns import Column
from batchline.core.data.tensors import Array
from batchline.core.samples.sample import MAX_ROWS

_MIN_ROWS = 8
# Of a wider table, only this many columns are looked at: first those with gaps or categories.
_MAX_COLUMNS = 256
# A column with more values than this does not hold categories.
_MAX_CATEGORIES = 200
# How many of the rows that show a case are considered.
_MAX_CANDIDATES = 1000
_GAP, _CATEGORY, _EXTREME = 8.0, 2.0, 1.0


def choose_rows(columns: Sequence[Column]) -> list[int]:
    """Return the positions of the chosen rows, the most ordinary first. They are always the same.

    After two rows without gaps come those that show the most cases: a gap in each column, each
    category, the least and the greatest numbers, the longest texts and texts that are not ASCII.
    """
    count = len(columns[0].missing)
    gaps = np.sum([column.missing for column in columns], axis=0)
    fullest = np.flatnonzero(gaps == gaps.min())
    chosen = dict.fromkeys(int(fullest[len(fullest) * third // 3]) for third in (1, 2))
    telling = sorted(columns, key=lambda c: not (c.missing.any() or c.spec.datatype == "STRING"))
    cases = [
        (weight, rows[:_MAX_CANDIDATES], shows)
        for column in telling[:_MAX_COLUMNS]
        for weight, shows in _cases(column)
        if len(rows := np.flatnonzero(shows))
    ]
    while len(chosen) < MAX_ROWS and (cases := [c for c in cases if not c[2][[*chosen]].any()]):
        scores = np.zeros(count)
        for weight, rows, _ in cases:
            scores[rows] += weight
        chosen[int(scores.argmax())] = None
    for position in np.linspace(0, count - 1, _MIN_ROWS).astype(int).tolist():
        if len(chosen) < _MIN_ROWS:
            chosen[position] = None
    return list(chosen)


def _cases(column: Column) -> Iterator[tuple[float, Array]]:
    """Yield what each case of a column is worth, with a mask of the rows that show it."""
    present, measures = ~column.missing, column.measures
    yield _GAP, column.missing
    if measures is not None and measures.size:
        flat = measures.reshape(len(measures), -1)
        yield _GAP, present & np.isnan(flat).any(axis=1)
        for reduce in (np.fmin.reduce, np.fmax.reduce):
            ends = reduce(flat, axis=1)
            yield _EXTREME, ends == reduce(ends)
    if column.spec.datatype == "STRING" and not column.spec.shape:
        yield _CATEGORY, np.array([not (text or "").isascii() for text in column.values])
    discrete = column.spec.datatype in ("STRING", "BOOL") or column.spec.dtype == "category"
    if discrete and not column.spec.shape and len(counts := column.counts) <= _MAX_CATEGORIES:
        # A column with many categories must not crowd out the others.
        weight = _CATEGORY * min(1, 8 / max(len(counts), 1))
        for value, _ in counts.most_common(MAX_ROWS):
            yield weight, present & (column.values == value)
