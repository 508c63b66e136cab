"""Builds the template context of the page that shows a version's training sample."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

from django.utils.text import Truncator

from batchline.core.data.signature import TensorSpec
from batchline.core.samples.sample import ColumnProfile, TrainingSample

_MAX_COLUMNS = 100
_MAX_TOP = 5
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS_SHOWN = (-62_135_596_800, 253_402_300_799)


def sample_page(sample: TrainingSample) -> dict[str, Any]:
    statistics = [row for column in sample.columns for row in _statistics(sample, column)]
    names = [column.name for column in sample.columns[:_MAX_COLUMNS]]
    outputs = list(dict.fromkeys(name for row in sample.rows for name in row.answer))
    return {
        "row_count": sample.row_count,
        "statistics": statistics[:_MAX_COLUMNS],
        "more": max(len(statistics) - _MAX_COLUMNS, 0),
        "names": names,
        "outputs": outputs,
        "rows": [
            (
                row.position,
                [_short(row.cells[name]) for name in names],
                [_short(row.answer.get(name)) for name in outputs],
            )
            for row in sample.rows
        ],
    }


def _statistics(sample: TrainingSample, column: TensorSpec) -> list[dict[str, Any]]:
    profiles = sample.profiles.get(column.name, ())
    dtype = " ".join(filter(None, [column.dtype or column.datatype, column.zone]))
    if not profiles:
        return [{"name": column.name, "dtype": dtype}]
    return [
        {
            "name": f"{column.name}[{at}]" if profiles[1:] else column.name,
            "dtype": dtype,
            "missing": f"{profile.missing / max(profile.count, 1):.1%}",
            "distinct": f"{profile.distinct:,}",
            "spread": _spread(profile),
            "top": [
                (_short(value), f"{count / max(profile.count, 1):.0%}")
                for value, count in profile.top[:_MAX_TOP]
            ],
        }
        for at, profile in enumerate(profiles)
    ]


def _spread(profile: ColumnProfile) -> list[str]:
    """Return the least value, the median and the greatest."""
    if not (quantiles := profile.quantiles):
        return []
    picked = [quantiles[0], quantiles[len(quantiles) // 2], quantiles[-1]]
    if profile.measure == "time":
        low, high = _SECONDS_SHOWN
        moments = [_EPOCH + timedelta(seconds=min(max(each, low), high)) for each in picked]
        return [f"{moment:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for moment in moments]
    return [f"{'length ' * (profile.measure == 'length')}{each:,.7g}" for each in picked]


def _short(value: object) -> str:
    if isinstance(value, list):
        value = value[:20]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "" if value is None else Truncator(text[:200]).chars(80)
