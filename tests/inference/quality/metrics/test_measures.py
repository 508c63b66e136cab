"""The metrics, with scikit-learn as the judge."""

import warnings

import numpy as np
import pytest
from sklearn import metrics as sk

from inference.quality.metrics.answers import line_up
from inference.quality.metrics.measures import confusion_matrix, measure
from inference.quality.metrics.tasks import Task

REGRESSION = Task("regression", "y")


def classifier(*classes, **more):
    return Task("classification", "label", "p", classes=classes, **more)


def judged(truth, predicted, scores, weights):
    """What scikit-learn gives, without what it calls undefined."""
    classes, given = list(range(scores.shape[1])), {"sample_weight": weights}
    average = "binary" if len(classes) == 2 else "macro"
    with warnings.catch_warnings(action="ignore"):
        found = {
            "accuracy": sk.accuracy_score(truth, predicted, **given),
            "f1": sk.f1_score(truth, predicted, average=average, zero_division=np.nan, **given),
            "log_loss": sk.log_loss(truth, scores, labels=classes, **given),
            "roc_auc": sk.roc_auc_score(truth, scores[:, 1], **given)
            if len(classes) == 2
            else sk.roc_auc_score(truth, scores, multi_class="ovr", labels=classes, **given),
        }
    return {name: value for name, value in found.items() if not np.isnan(value)}


def test_a_classifier_s_metrics_are_scikit_learn_s_with_ties_weights_and_missing_classes():
    undefined = set()
    for seed in range(60):
        random = np.random.default_rng(seed)
        rows, width = random.choice([1, 2, 7, 200]), random.choice([2, 2, 3, 5])
        truth = random.integers(random.choice([1, width, width]), size=rows)
        # Few distinct votes give ties, and probabilities of exactly 0 and 1.
        votes = random.integers(random.choice([2, 4, 10**6]), size=(rows, width)).astype(float)
        votes[votes.sum(1) == 0] = 1
        scores = votes / votes.sum(1, keepdims=True)
        predicted, weights = scores.argmax(1), random.integers(1, 4, rows) if seed % 2 else None
        answers = line_up(classifier(*range(width)), truth, {"label": predicted, "p": scores})
        ours = measure(answers, weights)
        assert ours.values == pytest.approx(judged(truth, predicted, scores, weights), abs=1e-12)
        assert len(ours.values) + len(ours.undefined) == 4
        counts = sk.confusion_matrix(truth, predicted, labels=range(width))
        assert confusion_matrix(answers).counts == counts.tolist()
        undefined |= ours.undefined.keys()
    assert undefined == {"f1", "roc_auc"}


def test_a_regressor_s_metrics_are_scikit_learn_s():
    for seed in range(20):
        random = np.random.default_rng(seed)
        truth = random.normal(random.choice([0, 1e6]), 10, random.choice([2, 300]))
        predicted = truth + random.normal(0, 5, len(truth))
        weights = random.integers(1, 4, len(truth)) if seed % 2 else None
        judges = {
            "mae": sk.mean_absolute_error, "rmse": sk.root_mean_squared_error, "r2": sk.r2_score,
        }  # fmt: skip
        expected = {name: f(truth, predicted, sample_weight=weights) for name, f in judges.items()}
        ours = measure(line_up(REGRESSION, truth, {"y": predicted}), weights)
        assert ours.values == pytest.approx(expected, abs=1e-10)


def test_a_weight_of_zero_is_the_same_as_leaving_the_row_out():
    random = np.random.default_rng(0)
    scores, weights = random.dirichlet([1] * 3, 50), random.poisson(1, 50)
    outputs = {"label": scores.argmax(1), "p": scores}
    answers = line_up(classifier(0, 1, 2), random.integers(3, size=50), outputs)
    drawn = answers.take(np.repeat(np.arange(50), weights))
    assert measure(answers, weights).values == pytest.approx(measure(drawn).values)


@pytest.mark.parametrize(
    ("labels", "answers", "reasons"),
    [
        ([0.1] * 3, [1, 2, 3], {"r2": "all labels are the same"}),
        ([1e200, 0], [0, 0], dict.fromkeys(["rmse", "r2"], "the numbers are too large")),
        (
            [None],
            [1],
            dict.fromkeys(["mae", "rmse", "r2"], "no row has both a label and an answer"),
        ),
    ],
)
def test_an_undefined_metric_is_absent_with_its_reason(labels, answers, reasons):
    values, undefined = measure(line_up(REGRESSION, labels, {"y": answers}))
    assert undefined == reasons
    assert values.keys() == {"mae", "rmse", "r2"} - reasons.keys()


def test_an_unknown_label_is_a_wrong_answer_and_has_its_own_row_in_the_matrix():
    truth, predicted = ["a", "b", "c", "x", "y", "a"], ["a", "b", "c", "a", "a", "b"]
    scores = np.eye(3)[[0, 1, 2, 0, 0, 1]] * 0.7 + 0.1
    answers = line_up(classifier("a", "b", "c"), truth, {"label": predicted, "p": scores})
    values, known = measure(answers).values, [0, 1, 2, 5]
    assert values["accuracy"] == 0.5
    assert values["f1"] == pytest.approx(sk.f1_score(truth, predicted, average="macro"))
    assert values["log_loss"] == pytest.approx(sk.log_loss(np.array(truth)[known], scores[known]))
    assert confusion_matrix(answers) == (
        ["a", "b", "c", "(unknown)"],
        [[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [2, 0, 0, 0]],
    )


def test_the_classes_1_and_2_get_scikit_learn_s_defaults():
    truth, predicted = [1, 2, 2, 1], [1, 1, 2, 1]
    # The first column cannot tell the first two rows apart.
    second = np.array([1e-30, 1e-20, 0.9, 0.2])
    outputs = {"label": predicted, "p": np.column_stack([1 - second, second])}
    ours = measure(line_up(classifier(1, 2), truth, outputs)).values
    assert ours["f1"] == pytest.approx(sk.f1_score(truth, predicted))
    assert ours["roc_auc"] == pytest.approx(sk.roc_auc_score(truth, second))
