"""Stores the labels in a table, which the readers of jobs' files read."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from django.conf import settings
from msgspec.structs import replace

from batchline.core.data.columns import folded
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from batchline.core.near_match import near_match
from inference.jobs import files
from inference.jobs.options import JobOptions, format_of, read_options
from inference.jobs.readers import numbers, read_rows
from inference.jobs.readers.jsonl import as_text
from inference.jobs.readers.keeping import EVERY_COLUMN, in_full
from inference.jobs.readers.rows import Chunk, Reading, Rows
from inference.quality.evaluation.report import RowFailure
from inference.quality.feedback import labels
from inference.quality.feedback.judging import judging_of
from inference.quality.metrics.labels import as_numbers, text_of
from inference.quality.metrics.tasks import Task, listed
from registry.models import ModelVersion, RegisteredModel

MAX_ROWS = 2_000_000
# Each part is a transaction, so other writers get their turns.
_PART_ROWS = 5000
_MOST_FAILURES = 20
_TEXT = pa.large_string()


class FeedbackFileReply(TypedDict):
    """What became of a file's rows. One whose label is `empty` changes nothing."""

    model: str
    rows: int
    accepted: int
    empty: int
    failed: int
    # The first few.
    failures: list[RowFailure]
    notes: list[str]


def take_file(
    model: RegisteredModel,
    path: Path,
    name: str,
    fields: Mapping[str, Any],
    key: str = "",
    scratch: Path | None = None,
) -> FeedbackFileReply:
    """Store the labels of a file. A bad row fails alone, and a bad file stores nothing.

    `fields` are `label`, the column's name, and a job's options for reading. `key` is as in
    `labels.store`.
    """
    labels.check_logs(model)
    column = fields.get("label") or "label"
    options = read_options({each: value for each, value in fields.items() if each != "label"})
    options = replace(options, input_format=options.input_format or format_of(name))
    rows = _read(path, options, column, scratch or files.scratch())
    task = _newest_task(model)
    may_be_answer = not fields.get("label") and task is not None and column in task.outputs
    table = pa.concat_tables(_tables(rows, column, may_be_answer))
    table = _with_plain_labels(table, task, options, rows.dialect.delimiter, column)
    # pandas writes integers that have gaps as 3.0.
    if pc.all(pc.match_substring_regex(table["id"], r"^(-?[0-9]+[.,]0)?$")).as_py():
        table = table.set_column(2, "id", pc.utf8_slice_codeunits(table["id"], 0, -2))
    # In the index's order, a large file is stored several times as fast.
    table = table.sort_by("request_id")
    reserved = labels.reserve(model, pc.max(table["row"]).as_py())
    accepted = empty = 0
    failures: list[tuple[int, str]] = []
    for part in table.to_batches(_PART_ROWS):
        good, revisions = [], []
        for row, request_id, id, label, fault in zip(*part.to_pydict().values(), strict=True):
            try:
                if fault:
                    failures.append((row, fault))
                elif label is None:
                    empty += 1
                else:
                    good.append(labels.checked(request_id, id, label))
                    revisions.append(reserved[row - 1])
            except InvalidInput as error:
                failures.append((row, str(error)))
        failures = sorted(failures)[:_MOST_FAILURES]
        if good:
            labels.store(model, good, key, revisions)
            accepted += len(good)
    return {
        "model": model.name,
        "rows": rows.count,
        "accepted": accepted,
        "empty": empty,
        "failed": rows.count - accepted - empty,
        "failures": [{"row": row, "message": message[:500]} for row, message in failures],
        "notes": rows.notes,
    }


def _read(path: Path, options: JobOptions, column: str, scratch: Path) -> Rows:
    # The names only help to find the header. Every cell is kept as it is.
    names = dict.fromkeys(("request_id", "id", column[:256]))
    inputs = tuple(TensorSpec(name, "STRING", (), optional=True, ignored=True) for name in names)
    reading = Reading(
        Signature(inputs, (TensorSpec("none", "BOOL", ()),), any_parameters=True),
        replace(options, keep=(EVERY_COLUMN,)),
        settings.BATCHLINE_LIMITS,
        settings.BATCHLINE_MAX_UNPACKED_BYTES,
        scratch,
    )
    rows = read_rows(path, reading)
    if rows.count > MAX_ROWS:
        raise TooLarge(f"the file has {rows.count} rows, and the limit is {MAX_ROWS}; split it")
    return rows


def _tables(rows: Rows, column: str, may_be_answer: bool) -> Iterator[pa.Table]:
    """Yield each row's number, its ids and label as text, and its fault."""
    start, names = 0, dict[str, str | None]()
    for chunk in rows.chunks:
        if may_be_answer and {"model_version", "error_code", column} <= chunk.kept.keys():
            raise BadRequest(
                f"the file looks like an export of the log, whose column {column} holds the "
                "model's own answers; name the column of true labels with the option `label`"
            )
        names = names or _find_columns([*chunk.kept], column)
        numbered = np.arange(start, start := start + len(chunk))
        faults: list[str | None] = [None] * len(chunk)
        cells = {role: _texts(chunk, name, faults) for role, name in names.items()}
        for at, error in chunk.items.errors.items():
            faults[at] = str(error)
        indexes = numbered if chunk.indexes is None else chunk.indexes
        yield pa.table({"row": indexes + 1, **cells, "fault": pa.array(faults, _TEXT)})


def _find_columns(given: list[str], label: str) -> dict[str, str | None]:
    def find(name: str) -> str | None:
        spelling = folded(name).replace("_", "")
        alike = [each for each in given if folded(each).replace("_", "") == spelling]
        if f"{name}.1" in given or (len(alike) > 1 and name not in alike):
            raise BadRequest(f"several columns are named {name[:80]}; rename all but one")
        return name if name in alike else next(iter(alike), None)

    # In an export of the log, an input of the same name pushes an id to `log.id`.
    names = {name: find(f"log.{name}") or find(name) for name in ("request_id", "id")}
    names["label"] = find(label)
    has = f"the file has {listed(given)}"
    if not names["label"]:
        raise BadRequest(f"no column {label[:80]!r}; {has}. Name it with the option `label`")
    others = [name for name in given if name not in names.values()]
    if not names["request_id"] and (near := near_match("request_id", others)):
        raise BadRequest(f"missing column: request_id; if {near[:80]} is that, rename it")
    if not (names["request_id"] or names["id"]):
        raise BadRequest(f"missing column: request_id or id; {has}")
    return names


def _texts(chunk: Chunk, name: str | None, faults: list[str | None]) -> pa.Array:
    """Return a column's cells as text, and note in `faults` those that are no single value."""
    if name is None:
        return pa.nulls(len(chunk), _TEXT)
    column = chunk.kept[name]
    if chunk.kept_is_json:
        values = column.fill_null("null").to_pylist()
        for at in (at for at, value in enumerate(values) if value[0] in "[{"):
            faults[at] = f"{name[:80]}: expected one text or number"
        return pa.array(map(as_text, values), _TEXT, size=len(values))
    try:
        return in_full(column).cast(_TEXT)
    except pa.ArrowException:
        message = f"the column {name[:80]} must hold text or numbers, not {column.type}"
        raise BadRequest(message) from None


def _newest_task(model: RegisteredModel) -> Task | None:
    ready = model.versions.filter(status=ModelVersion.Status.READY).order_by("-number")
    for version in ready:
        if version.config.log or version.log_files.exists():
            with suppress(BadRequest):
                return judging_of(version).task
    return None


def _with_plain_labels(
    table: pa.Table, task: Task | None, options: JobOptions, delimiter: str, column: str
) -> pa.Table:
    """Make null of the labels that mean no value, and write a regression's with a point."""
    texts = table["label"].combine_chunks()
    empty = numbers.absent_cells(texts)
    if task and task.kind == "regression":
        finder = numbers.NotationFinder(options.decimal, delimiter, options.input_format == "excel")
        is_typed = options.input_format not in ("csv", "excel")
        if not is_typed:
            finder.observe([(column, texts)], table["row"].to_numpy() - 1)
        values = as_numbers(texts, finder.decide())[0]
        unread = np.flatnonzero(~(empty | (np.abs(values) < math.inf)))
        faults = table["fault"].to_numpy()
        faults[unread] = [each or f"{column[:80]}: expected a number" for each in faults[unread]]
        table = table.set_column(4, "fault", pa.array(faults, _TEXT))
        texts = pa.array(values).cast(_TEXT)
    elif task:
        # A class may be called None.
        classes = pa.array([*map(text_of, task.names or task.classes)] or ["None", "none"], _TEXT)
        empty = empty & ~pc.is_in(texts, classes).to_numpy(zero_copy_only=False)
    return table.set_column(3, "label", pc.if_else(empty, None, texts))
