"""Turns the results of an evaluation's job into its metrics. It runs in the job's feeder."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from django.db import transaction
from django.dispatch import Signal
from django.utils import timezone

from batchline.core.errors import BadRequest, TooLarge
from inference.jobs import files
from inference.jobs.readers.numbers import NotationFinder
from inference.jobs.readers.rows import OutputDialect
from inference.jobs.results import ERROR_CODE
from inference.models import Job
from inference.quality.evaluation import datasets, records
from inference.quality.evaluation.options import parse
from inference.quality.evaluation.report import Report, check_labels, make_report
from inference.quality.metrics.answers import Answers, Outcome, line_up
from inference.quality.metrics.doubts import check_guessed_task
from inference.quality.metrics.labels import as_arrow
from registry.artifacts import version_files
from registry.models import Artifact, Evaluation, RegisteredModel

MAX_ROWS = 5_000_000
_MAX_RESULT_BYTES = 2**30
_MOST_FAILURES, _LONGEST_MESSAGE = 20, 500
# The results' names for the column of labels, and for that of the split.
LABEL, GROUP = "@label", "@group"
_NOT_FINITE = "the answer is missing, or is not finite"

# Sent in the feeder when every row has a saved result, with `evaluation`, `job`, and the `path` of
# the data set's file. It may be sent again after a crash. A BatchlineError fails the evaluation.
rows_ran = Signal()


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise TooLarge(f"the file has {count} rows, and an evaluation takes {MAX_ROWS}; sample it")


def finish(
    evaluation: Evaluation,
    job: Job,
    path: Path,
    tables: Iterator[pa.Table],
    end_job: Callable[[], None],
) -> None:
    """Compute and store the metrics, in one transaction with `end_job`."""
    rows_ran.send(Evaluation, evaluation=evaluation, job=job, path=path)
    report = results = None
    dataset, saves = evaluation.dataset, "save_as" in evaluation.options
    assert dataset
    if evaluation.label:
        table = _joined(tables).replace_schema_metadata(
            {"delimiter": OutputDialect(**job.dialect).delimiter}
        )
        report = _report(evaluation, table)
        report["notes"] = list(job.notes)
        if dataset.kept or saves:
            results = _store(table)
    try:
        with transaction.atomic():
            RegisteredModel.lock(evaluation.version.model_id)
            end_job()
            if saves:
                evaluation.dataset = datasets.save_kept(dataset)
            if report:
                metrics = report["metrics"].items()
                evaluation.metrics = {name: v for name, v in metrics if isinstance(v, float)}
                if taken := records.publish(evaluation):
                    report["notes"].append(f"the version keeps its own {', '.join(taken)}")
                evaluation.report_json = msgspec.json.encode(report).decode()
            evaluation.status, evaluation.results = Evaluation.Status.DONE, results
            evaluation.ended_at = timezone.now()
            evaluation.save(force_update=True)
    finally:
        if results:
            version_files.delete_if_unused(results)


def answers_in(table: pa.Table, evaluation: Evaluation) -> Answers:
    """Line up the labels and the outputs in a table of an evaluation's results."""
    options = parse(evaluation.options)
    task = options.task_of(evaluation.version.inspection.caller_signature)
    outputs = {
        name: table[f"output.{name}" if f"output.{name}" in table.column_names else name]
        for name in task.outputs
    }
    labels = as_arrow(table[LABEL])
    delimiter = table.schema.metadata[b"delimiter"].decode()
    # A sheet's cells have been written with a point.
    finder = NotationFinder(options.job.decimal, delimiter, options.job.input_format == "excel")
    if task.kind == "regression" and labels.type in (pa.string(), pa.large_string()):
        finder.observe([(options.label, labels)], table["row"].to_numpy() - 1)
        # A job has these delimiters only if the inputs' cells have decimal commas.
        finder.mark = finder.mark or ("," if delimiter in "\t|" else None)
    return line_up(task, labels, outputs, finder.decide())


def _joined(tables: Iterator[pa.Table]) -> pa.Table:
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes) > _MAX_RESULT_BYTES:
            raise TooLarge(f"the results are over {_MAX_RESULT_BYTES} bytes; sample the file")
    return pa.concat_tables(held)


def _report(evaluation: Evaluation, table: pa.Table) -> Report:
    if not table[ERROR_CODE].null_count:
        raise BadRequest(f"every row failed; row {table['row'][0]}: {table['error'][0]}")
    answers = answers_in(table, evaluation)
    if answers.count(Outcome.FAILED) == len(answers):
        raise BadRequest(f"in every row, {_NOT_FINITE}")
    if "task" not in evaluation.options:
        check_guessed_task(answers, evaluation.version)
    check_labels(answers, evaluation.label)
    # A split by the labels themselves has no column of its own.
    split = GROUP if GROUP in table.column_names else LABEL
    report = make_report(answers, as_arrow(table[split]) if "by" in evaluation.options else None)
    failed = table.select(["row", ERROR_CODE, "error"]).filter(answers.outcomes == Outcome.FAILED)
    codes = failed[ERROR_CODE].fill_null("invalid_output").value_counts().to_pylist()
    report["error_counts"] = {each["values"]: each["counts"] for each in codes}
    report["failures"] = [
        {"row": each["row"], "message": (each["error"] or _NOT_FINITE)[:_LONGEST_MESSAGE]}
        for each in failed.slice(0, _MOST_FAILURES).to_pylist()
    ]
    return report


def _store(table: pa.Table) -> Artifact:
    with tempfile.TemporaryFile(dir=files.scratch()) as file:
        pq.write_table(table, file)
        file.seek(0)
        return version_files.store_file("results.parquet", file)
