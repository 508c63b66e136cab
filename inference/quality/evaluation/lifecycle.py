"""Starts, finds and deletes evaluations, for the admin, the API and the CLI alike."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from django.db import transaction

from batchline.core.errors import BadRequest, Conflict, InvalidInput, NotFound
from batchline.core.names import Ref
from batchline.core.versions import Version
from inference.jobs import files
from inference.jobs import lifecycle as jobs
from inference.models import Job
from inference.quality.evaluation import datasets, records
from inference.quality.evaluation.options import given_options, parse
from inference.quality.evaluation.scoring import answers_in
from inference.quality.metrics.answers import Answers
from registry.models import Dataset, Evaluation, RegisteredModel
from registry.models.fields import storable
from registry.versions.pipelines import plan_of
from registry.versions.resolve import find_model, find_version

# The options that make two evaluations of one file answer different questions.
_TERMS = ("label", "sheet", "positive", "parameters")


def evaluate_file(
    version: Version, sent: datasets.Sent, fields: Mapping[str, Any], who: str, save_as: str = ""
) -> Evaluation:
    """Start an evaluation on a file, which is deleted at the end unless it is saved by a name.

    Without the field `label` the rows are only run, for the receivers of `scoring.rows_ran`.
    """
    parse(given_options(fields)).for_job(version.signature)
    model = find_model(version.model)
    # A split is a question about one evaluation, and no part of the data set.
    own = {**fields, "by": ""}
    with datasets.uploaded(model, sent, own, who, save_as) as dataset, transaction.atomic():
        if save_as:
            dataset = datasets.save_kept(dataset)
        else:
            dataset.save()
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
        same = {name: v for name, v in each.options.items() if name != "by"} == dataset.options
        whole = each.report.get("error_counts", {}).keys() <= {InvalidInput.code}
        if same and whole and each.steps == steps:
            return each
    return evaluate(version, dataset, who)


def read_answers(evaluation: Evaluation) -> Answers:
    """Return every row's label and answer, in the file's order. It may take seconds."""
    if evaluation.results is None:
        raise Conflict(f"the {evaluation} has no results: it is not done, or its data set is gone")
    with tempfile.TemporaryDirectory(dir=files.scratch()) as folder:
        table = pq.read_table(datasets.local_copy(evaluation.results, Path(folder)))
    return answers_in(table, evaluation)


def find_evaluation(model: RegisteredModel, uid: str) -> Evaluation:
    """Return an evaluation by its id, or by the first 8 characters of it."""
    rows = Evaluation.objects.filter(version__model=model).exclude(prefix="")
    rows = rows.select_related("version__model", "dataset")
    found = list(rows.filter(uid__startswith=uid)[:2]) if uid.isalnum() and uid[7:] else []
    if not found:
        raise NotFound(f"{model} has no evaluation {uid[:80]!r}")
    if found[1:]:
        raise BadRequest(f"several evaluations begin with {uid}; give the whole id")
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
    for dataset in spare.exclude(evaluations__status=Evaluation.Status.RUNNING):
        datasets.delete_dataset(dataset)
