"""Compares a period of a version's log with its reference."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import reduce
from typing import Literal, NotRequired, TypedDict

import pyarrow as pa
import pyarrow.compute as pc
from django.utils import timezone

from batchline.core.data.checks import listed
from batchline.core.errors import BadRequest, Conflict
from inference.quality.drift import watch
from inference.quality.drift.columns import MIN_VALUES
from inference.quality.drift.comparison import MIN_ROWS, ColumnDrift, Comparison
from inference.quality.drift.profiles import ReferenceProfiles
from inference.quality.drift.reference import find_reference
from inference.quality.log import reader
from inference.quality.log.schema import INPUT
from registry.models import ModelVersion
from registry.models.fields import storable
from registry.queries.describe import Time

# The last day is judged, or the last week if the day has too few rows.
_WINDOWS = (timedelta(days=1), timedelta(days=7))
# Of a busier period, only the newest files are read.
_MAX_ROWS, _MAX_BYTES = 5_000_000, 2**31
# Small files are counted together, since a count costs as much for a few rows as for thousands.
_BATCH_ROWS, _BATCH_BYTES = 2**15, 8 * 2**20


class DriftReport(TypedDict):
    """How far the `rows` logged from `since` until `until` have moved from the reference.

    `score` is the highest of the columns that are not ignored. `notes` say what could not be
    compared, and what to do about it.
    """

    model: str
    version: int
    status: Literal["drifted", "stable", "too_few_rows"]
    drifted: bool
    score: float | None
    since: Time
    until: Time
    rows: int
    notes: list[str]
    columns: list[ColumnDrift]
    history: NotRequired[list[watch.DriftPoint]]


def measure(
    version: ModelVersion,
    since: datetime | None = None,
    until: datetime | None = None,
    details: bool = False,
) -> DriftReport:
    """Return the drift of a period, by default of the latest. Raise Conflict without a reference.

    With `details`, it has each column's distributions, which name private values.
    """
    if (reference := find_reference(version)) is None:
        raise Conflict(f"{version} has no reference data; give it some with {_command(version)}")
    end, state = until or timezone.now(), watch.find_watch(version)
    if not all(1900 <= time.year < 9999 for time in (since or end, end)):
        raise BadRequest("the period must lie between the years 1900 and 9998")
    if since and since >= end:
        raise BadRequest("the period must begin before it ends", "since")
    log = version.config.log
    for start in [since] if since else [end - window for window in _WINDOWS]:
        comparison = Comparison(version.snapshot().signature, reference, log.exclude if log else ())
        is_whole = _count(version, comparison, start, end)
        if comparison.rows >= MIN_ROWS:
            break
    columns = comparison.judge(() if since or until else state.drifted, state.ignored, details)
    scores = [c["score"] for c in columns if c["score"] is not None and c["note"] != "ignored"]
    drifted = any(column["drifted"] for column in columns)
    judged = any(column["score"] is not None for column in columns)
    notes = [] if is_whole else [f"Only the newest {comparison.rows:,} rows were compared."]
    return {
        "model": version.model.name,
        "version": version.number,
        "status": "drifted" if drifted else "stable" if judged else "too_few_rows",
        "drifted": drifted,
        "score": max(scores, default=None),
        "since": start.astimezone(UTC).isoformat(),
        "until": end.astimezone(UTC).isoformat(),
        "rows": comparison.rows,
        "notes": [*_notes(version, reference, comparison), *notes],
        "columns": columns,
    }


def ignore_columns(version: ModelVersion, names: Sequence[str]) -> None:
    """Choose the columns that never count as drifted, in place of those chosen before."""
    reference = find_reference(version) or ReferenceProfiles({})
    known = Comparison(version.snapshot().signature, reference).columns
    before = watch.find_watch(version).ignored
    if unknown := [name for name in names if name not in known and name not in before]:
        has = f"; it has {listed(known)}" if known else ""
        raise BadRequest(f"the reference has no column {unknown[0][:80]!r}{has}", "ignored")
    watch.start_again(version, ignored=sorted({*map(storable, names)}))


def without_new_values(columns: Iterable[ColumnDrift]) -> None:
    """Unname the values that only the log has, for a reader who may not read the log."""
    for column in columns:
        for bar in column["distribution"]["bars"] if "distribution" in column else ():
            bar["label"] = "(a new value)" if bar["new"] else bar["label"]


def _count(version: ModelVersion, comparison: Comparison, since: datetime, until: datetime) -> bool:
    """Count a period's rows, newest first. Return False if there were too many to read."""
    names, size = ["status", *comparison.tensors], 0
    tables = reader.read(
        version, names, since=since, until=until, sources=reader.ALL, newest_first=True
    )
    for table in _in_batches(tables):
        if comparison.rows >= _MAX_ROWS or size >= _MAX_BYTES:
            return False
        size += table.nbytes
        # An invalid item has no inputs, and must not pass for gaps. Other failed items count.
        kept = pc.equal(table["status"], "ok")
        if not pc.all(kept).as_py():
            has_input = (table[name].is_valid() for name in names if name.startswith(INPUT))
            table = table.filter(reduce(pc.or_, has_input, kept))
        comparison.add(table)
    return True


def _in_batches(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, rows, size = [], 0, 0
    for table in tables:
        held.append(table)
        rows, size = rows + len(table), size + table.nbytes
        if rows >= _BATCH_ROWS or size >= _BATCH_BYTES:
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held)


def _notes(
    version: ModelVersion, reference: ReferenceProfiles, comparison: Comparison
) -> Iterator[str]:
    log = version.config.log
    if not (log and log.percent):
        edit = f"batchline version edit {version.model} {version.number} --config -"
        yield f"It logs no predictions. To start: `echo 'log: {{percent: 100}}' | {edit}`"
    if comparison.rows < MIN_ROWS:
        yield f"There are too few rows to tell: {comparison.rows} are logged, of {MIN_ROWS} needed."
    rows = max((column.profile.count for column in comparison.columns.values()), default=0)
    if comparison.columns and rows < MIN_VALUES:
        yield (
            f"The reference has too few rows to tell: {rows}, of {MIN_VALUES} needed. "
            f"Give it more with {_command(version)}"
        )
    elif not reference.outputs:
        yield (
            "Outputs are not compared, since the reference has none. To add them, run "
            f"{_command(version)} on rows that the model was not trained on."
        )
    if log and (unlogged := [name for name in log.exclude if name in reference.inputs]):
        yield f"Not compared, since the log leaves them out: {', '.join(unlogged)}."


def _command(version: ModelVersion) -> str:
    return f"`batchline reference set {version} FILE`"
