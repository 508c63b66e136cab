"""Refuses labels that suggest another task or numbering than a version's outputs do."""

import numpy as np

from batchline.core.errors import BadRequest
from batchline.core.versions import TABLE_RUNTIMES
from inference.quality.metrics.answers import Answers, Outcome
from inference.quality.metrics.labels import key_of
from inference.quality.metrics.tasks import listed
from registry.models import ModelVersion

# The boosters also give a plain number for objectives such as binary:logitraw and cross_entropy.
_KNOW_REGRESSORS = {*TABLE_RUNTIMES} - {"xgboost", "lightgbm"}
_CHOOSE = "set the option `task` to regression or classification"


def check_guessed_task(answers: Answers, version: ModelVersion) -> None:
    """Raise BadRequest if one output may as well be a number as the score of a class."""
    task = answers.task
    if task.kind == "regression":
        truth = answers.truth[answers.usable]
        is_known = version.config.runtime in _KNOW_REGRESSORS
        if not is_known and len(truth) and np.isin(truth, (0, 1)).all():
            raise BadRequest(
                f"every label is 0 or 1, so the output {task.prediction} may be a number or "
                f"the score of class 1; {_CHOOSE}"
            )
    elif not (task.prediction or task.names):
        specs = version.inspection.caller_signature.outputs
        spec = next(each for each in specs if each.name == task.scores)
        amounts = {key for key in map(key_of, answers.unknown_labels) if not isinstance(key, str)}
        if spec.shape in ((), (1,)) and not spec.classes and len(amounts) > 1:
            raise BadRequest(
                f"the labels are not only 0 and 1, so the output {spec.name} may be a number or "
                f"the score of a class; {_CHOOSE}"
            )


def check_numbering(answers: Answers) -> None:
    """Refuse labels that count from 1, or are -1 and 1, if the version's classes count from 0."""
    count = len(answers.classes)
    if answers.task.names or not count or [*map(key_of, answers.classes)] != [*range(count)]:
        return
    known = np.unique(answers.truth[answers.outcomes == Outcome.JUDGED]).tolist()
    given = {*known, *map(key_of, answers.unknown_labels)}
    if given == {*range(1, count + 1)} or (count == 2 and given == {-1, 1}):
        raise BadRequest(
            f"the version's classes are {listed(answers.classes)}, and the labels are "
            f"{listed(map(str, sorted(given)))}; list the labels that stand for the classes, in "
            "the classes' order, with the option `classes`",
            "label",
        )
