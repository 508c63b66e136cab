"""Puts evaluations' metrics among a version's own, where they can be ranked and compared.

Their names are such as `holdout/accuracy`. A value that a user logged is never changed.
"""

from django.db.models import QuerySet

from batchline.core.metadata import MAX_ENTRIES, VersionMetadata
from registry.models import Evaluation, ModelVersion
from registry.versions.metadata import set_metadata


def choose_prefix(evaluation: Evaluation) -> str:
    """Return the data set's name, with a suffix if that already stands for other rows or labels.

    So the versions' numbers under one name can always be compared. The model must be locked.
    """
    name = evaluation.dataset_name
    others = Evaluation.objects.filter(version__model=evaluation.version.model_id)
    others = others.filter(dataset_name=name).exclude(status=Evaluation.Status.FAILED)
    taken = dict(others.exclude(prefix="").values_list("terms", "prefix"))
    unused = f"{name}-{evaluation.terms[:6]}" if name in taken.values() else name
    return taken.get(evaluation.terms, unused)


def publish(evaluation: Evaluation) -> list[str]:
    """Store the metrics in place of an earlier evaluation's, and return the names that are taken.

    The model must be locked.
    """
    return _replace(evaluation, list(_earlier(evaluation)), evaluation.metrics)


def withdraw(evaluation: Evaluation) -> None:
    """Remove the metrics, or go back to the latest other evaluation's. The model must be locked."""
    if evaluation.status == Evaluation.Status.DONE:
        others = list(_earlier(evaluation))
        _replace(evaluation, [evaluation, *others], others[0].metrics if others else {})


def _earlier(evaluation: Evaluation) -> QuerySet[Evaluation]:
    same = Evaluation.objects.filter(version=evaluation.version_id, prefix=evaluation.prefix)
    done = same.filter(status=Evaluation.Status.DONE).exclude(pk=evaluation.pk)
    return done.defer("report_json").order_by("-ended_at")


def _replace(evaluation: Evaluation, old: list[Evaluation], new: dict[str, float]) -> list[str]:
    """Replace the values that the `old` evaluations stored, and return the names that cannot be."""
    version, prefix = ModelVersion.objects.get(pk=evaluation.version_id), evaluation.prefix
    stored = {(f"{prefix}/{name}", value) for each in old for name, value in each.metrics.items()}
    ours = {name for name, value in version.metrics.items() if (name, value) in stored}
    wanted = {f"{prefix}/{name}": value for name, value in new.items()}
    is_full = len(version.metrics.keys() | wanted) > MAX_ENTRIES
    taken = [name for name in wanted if name not in ours and (name in version.metrics or is_full)]
    changes = dict.fromkeys(ours) | {name: v for name, v in wanted.items() if name not in taken}
    set_metadata(version, VersionMetadata(metrics=changes))
    return taken
