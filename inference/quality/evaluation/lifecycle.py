"""Starts, finds and deletes evaluations, for the admin, the API and the CLI alike."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from django.db import transaction
from django.db.models import QuerySet

from batchline.core.errors import BadRequest, Conflict, InvalidInput, NotFound
from batchline.core.names import Ref
from batchline.core.versions import Version
from inference.jobs import files
from inference.jobs import lifecycle as jobs
from inference.models import Job
from inference.quality.evaluation import datasets, records
from inference.quality.evaluation.options import PASSING_OPTIONS, given_options, parse
from inference.quality.evaluation.scoring import answers_in
from inference.quality.metrics.answers import Answers
from registry.models import Dataset, Evaluation, RegisteredModel
from registry.models.fields import storable
from registry.versions.pipelines import plan_of
from registry.versions.resolve import find_model, find_version

# The options that make two evaluations of one file answer different questions.
_TERMS = ("label", "sheet", "positive", "parameters")


def start(version: Version, sent: datasets.Sent, fields: Mapping[str, Any], who: str) -> Evaluation:
    """Start an evaluation on a labelled file, or on the kept data set that `fields` name."""
    fields = dict(fields)
    if not (name := fields.pop("dataset", "")):
        if sent and not fields.get("label"):
            raise BadRequest("name the column that holds the labels, with the option `label`")
        return evaluate_file(version, sent, fields, who)
    if sent:
        raise BadRequest("give a file or a kept data set, not both", "dataset")
    if fields.get("save_as"):
        raise BadRequest("only a file can be saved; this data set is kept already", "save_as")
    return evaluate(version, datasets.find_dataset(find_model(version.model), name), who, fields)


def evaluate_file(
    version: Version, sent: datasets.Sent, fields: Mapping[str, Any], who: str
) -> Evaluation:
    """Start an evaluation on a file, which is then deleted, unless it succeeds and has `save_as`.

    Without the field `label` the rows are only run, for the receivers of `scoring.rows_ran`.
    """
    options = parse(given_options(fields))
    options.for_job(version.signature)
    model, name = find_model(version.model), options.save_as
    with datasets.uploaded(model, sent, _lasting(fields), who, name) as new, transaction.atomic():
        dataset = (name and datasets.check_name_free(new)) or new
        if dataset is new:
            new.save()
        return evaluate(version, dataset, who, fields)


@transaction.atomic
def evaluate(
    version: Version, dataset: Dataset, who: str, fields: Mapping[str, Any] = {}
) -> Evaluation:
    """Start an evaluation on a stored data set. `fields` replace the data set's own options."""
    given = dataset.options | given_options(fields)
    options = parse(given).for_job(version.signature)
    evaluation = Evaluation(
        dataset=dataset,
        dataset_name=dataset.name,
        file_name=dataset.file_name,
        digest=dataset.digest,
        options_json=datasets.options_text(given),
        created_by=storable(who)[:200],
    )
    job = jobs.create_evaluation_job(version, evaluation, options)
    if not Dataset.objects.filter(pk=dataset.pk, model__name=version.model).exists():
        raise NotFound(f"{version.model} does not keep {dataset}")
    evaluation.version = find_version(Ref(version.model, version.number))
    evaluation.steps = job.steps
    terms = {name: given.get(name) for name in _TERMS} | {"digest": dataset.digest}
    evaluation.terms = hashlib.sha256(datasets.options_text(terms).encode()).hexdigest()
    evaluation.prefix = records.choose_prefix(evaluation) if evaluation.label else ""
    evaluation.save()
    return evaluation


@transaction.atomic
def find_or_evaluate(version: Version, dataset: Dataset, who: str) -> Evaluation:
    """Return the version's evaluation on a data set that is running or done, or else start one.

    One that failed does not count, nor one with rows that may succeed at another try. So keep the
    `uid` and follow that: a loop that calls this would start them again for ever.
    """
    RegisteredModel.lock(dataset.model_id)
    steps = plan_of(version).steps if version.inspection.graph else {}
    earlier = dataset.evaluations.filter(version__uid=version.uid)
    for each in earlier.exclude(status=Evaluation.Status.FAILED):
        whole = each.report.get("error_counts", {}).keys() <= {InvalidInput.code}
        if whole and each.steps == steps and _lasting(each.options) == dataset.options:
            return each
    return evaluate(version, dataset, who)


def read_answers(evaluation: Evaluation) -> Answers:
    """Return every row's label and answer, in the file's order. It may take seconds."""
    if evaluation.results is None:
        raise Conflict(f"the {evaluation} has no results: it is not done, or its data set is gone")
    with tempfile.TemporaryDirectory(dir=files.scratch()) as folder:
        table = pq.read_table(datasets.local_copy(evaluation.results, Path(folder)))
    return answers_in(table, evaluation)


def evaluations_of(
    model: RegisteredModel, version: int | None = None, dataset: str = ""
) -> QuerySet[Evaluation]:
    """Return a model's evaluations that have labels, newest first."""
    rows = Evaluation.objects.filter(version__model=model).exclude(prefix="")
    rows = rows.filter(version__number=version) if version else rows
    rows = rows.filter(dataset_name=storable(dataset)) if dataset else rows
    large = ("version__config_json", "version__findings_json", "version__chosen_json")
    return rows.select_related("version__model", "dataset").defer(*large)


def find_evaluation(model: RegisteredModel, uid: str) -> Evaluation:
    """Return an evaluation by its id, or by the first 8 characters of it."""
    rows = evaluations_of(model)
    found = list(rows.filter(uid__startswith=uid)[:2]) if uid.isalnum() and uid[7:] else []
    if not found:
        raise NotFound(f"{model} has no evaluation {uid[:80]!r}")
    if found[1:]:
        raise NotFound(f"several evaluations begin with {uid}; give the whole id")
    return found[0]


@transaction.atomic
def delete_evaluation(evaluation: Evaluation) -> None:
    """Stop an evaluation, and delete it with its results and the metrics that it stored."""
    RegisteredModel.lock(evaluation.version.model_id)
    for job in Job.objects.filter(uid=evaluation.uid):
        jobs.delete(job)
    for row in Evaluation.objects.filter(pk=evaluation.pk):
        records.withdraw(row)
        row.delete()
    transaction.on_commit(clean_up)


def clean_up() -> None:
    """Delete the jobs of evaluations that have ended, and the data sets that are not kept."""
    for job in Job.objects.filter(owner=Job.EVALUATIONS).exclude(status__in=Job.OPEN):
        jobs.delete(job)
    spare = Dataset.objects.filter(kept=False)
    # Each is read first, since a deletion would lock SQLite's file even if it finds nothing.
    for dataset in spare.exclude(evaluations__status=Evaluation.Status.RUNNING):
        dataset.delete()


def _lasting(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in PASSING_OPTIONS}
