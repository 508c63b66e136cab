"""Writes Arrow's times, durations and periods as the text that a model's inputs take."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batchline.core.data.signature import TensorSpec
from batchline.core.errors import BadRequest

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAYS = r"^-?[0-9]{1,6}(\.[0-9]+)?(e-[0-9]{1,3})?$"
_PERIOD_UNITS = {"period[D]": "D", "period[M]": "M", "period[Y-DEC]": "Y", "period[h]": "h"}


def as_text(column: pa.Array) -> pa.Array:
    """Return times as Arrow writes them, and durations as pandas does: `1 days 02:00:00`."""
    if not types.is_duration(column.type):
        return column.cast(pa.large_string())
    per_second = _PER_SECOND[column.type.unit]

    def written(count: int) -> str:
        seconds, part = divmod(count, per_second)
        days, seconds = divmod(seconds, 86_400)
        clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        fraction = f".{part:0{len(str(per_second)) - 1}}" if part else ""
        return f"{days} days {'+' * (days < 0)}{clock}{fraction}"

    counts = column.cast(pa.int64()).to_pylist()
    return pa.array([None if each is None else written(each) for each in counts], pa.large_string())


def as_iso(column: pa.Array) -> pa.Array:
    """Return dates and times in ISO 8601, each with the offset that its zone then had."""
    return pc.replace_substring_regex(as_text(column), r"(:.*[+-][0-9]{2})([0-9]{2})$", r"\1:\2")


def days_as_durations(texts: pa.Array) -> pa.Array:
    """Rewrite the cells that are numbers, since a spreadsheet counts a duration in days."""
    pointed = pc.replace_substring(texts, ",", ".")
    days = pc.if_else(pc.match_substring_regex(pointed, _DAYS), pointed, None).cast(pa.float64())
    counts = pc.round(pc.multiply(days, 86_400e6)).cast(pa.int64(), safe=False)
    return pc.coalesce(as_text(counts.cast(pa.duration("us"))), texts)


def periods_as_text(column: pa.Array, spec: TensorSpec) -> pa.Array:
    """Return the periods that pandas saves in Parquet, as how many have passed since 1970."""
    counts = column.fill_null(0).to_numpy().astype(np.int64)
    if spec.dtype == "period[Q-DEC]":
        texts = [f"{1970 + count // 4}Q{count % 4 + 1}" for count in counts.tolist()]
    elif unit := _PERIOD_UNITS.get(spec.dtype or ""):
        texts = counts.astype(f"datetime64[{unit}]").astype(str).tolist()
    else:
        raise BadRequest(f"cannot read {spec.dtype} from numbers; save it as text", spec.name)
    return pc.if_else(column.is_null(), None, pa.array(texts, pa.large_string()))
