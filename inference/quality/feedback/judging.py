"""Decides how a version's logged answers are judged: as its latest evaluation judged them."""

from typing import NamedTuple

from inference.quality.evaluation.options import parse
from inference.quality.metrics.tasks import Task, find_task
from registry.models import Evaluation, ModelVersion

_MOST_TRIED = 20


class Judging(NamedTuple):
    """A version's task, with the id of the evaluation whose options chose it, if any did."""

    version: ModelVersion
    task: Task
    evaluation: str | None = None


def judging_of(version: ModelVersion) -> Judging:
    """Return how to judge a version, or raise BadRequest if its signature does not tell.

    A version that was never evaluated follows another that has the same outputs.
    """
    signature = version.inspection.caller_signature
    done = Evaluation.objects.filter(status=Evaluation.Status.DONE).exclude(prefix="")
    done = done.defer("report_json").select_related("version")
    own, all_versions = done.filter(version=version), done.filter(version__model=version.model_id)
    for evaluation in own[:1] or all_versions[:_MOST_TRIED]:
        if evaluation.version.inspection.caller_signature.outputs == signature.outputs:
            if not evaluation.options.keys() & {"task", "output", "positive", "classes"}:
                break
            return Judging(version, parse(evaluation.options).task_of(signature), evaluation.uid)
    return Judging(version, find_task(signature))
