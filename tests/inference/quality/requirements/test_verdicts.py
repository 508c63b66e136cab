"""Tests the paired comparison of two versions' answers, and the verdicts on it."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from batchline.core.errors import BadRequest
from batchline.core.releases.requirements import parse_terms
from inference.quality.metrics.answers import line_up
from inference.quality.metrics.tasks import Task
from inference.quality.requirements.pairing import add_intervals, pair
from inference.quality.requirements.verdicts import faults


def classified(wrong=(), failed=()):
    said = [None if row in failed else int(row in wrong) for row in range(100)]
    return line_up(Task("classification", "p", classes=(0, 1)), [0] * 100, {"p": said})


def regressed(error):
    return line_up(Task("regression", "p"), np.arange(9.0), {"p": np.arange(9.0) + error})


def refusal(candidate, baseline, **terms):
    terms = parse_terms({"dataset": "d", "metric": "accuracy", **terms})
    return "; ".join(faults(terms, pair(candidate, baseline), 2, 1 if baseline else None))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"metric": "mae", "min": 1}, "a lower mae is better; give --max"),
        ({"metric": "f1", "max": 1}, "a higher f1 is better; give --min"),
        ({"metric": "r2"}, "r2 has no bound"),
        ({"metric": "accuracy", "min": 90}, "write 90% as 0.9"),
        ({"metric": "accuracy", "max_drop": 1}, "write one point as 0.01"),
        ({"metric": "rmse", "max": -1}, "never below 0"),
        ({"metric": "rmse", "max_drop": -1}, "max_drop"),
        ({"metric": "r2", "min": float("nan")}, "min"),
        ({"metric": "auc", "min": 0.5}, "roc_auc"),
    ],
)
def test_an_ambiguous_or_senseless_bound_is_refused(terms, message):
    with pytest.raises(BadRequest, match=message):
        parse_terms({"dataset": "d", **terms})


def test_a_bound_is_met_exactly_and_a_miss_says_both_values():
    old, new = classified(range(5)), classified(range(6))
    assert refusal(new, old, min=0.94, max_drop=0.01) == ""
    assert refusal(new, None, max_drop=0) == ""
    assert refusal(new, old, min=0.95, max_drop=0.005) == (
        "accuracy on d is 0.94 for version 2 (version 1: 0.95), and must be at least 0.95; "
        "accuracy on d is 0.94 for version 2 and 0.95 for version 1, which is 0.01 worse, and may "
        "be at most 0.005 worse"
    )
    assert "version 2 has no roc_auc on d" in refusal(new, old, metric="roc_auc", min=0)


def test_for_an_error_a_drop_is_a_rise():
    assert refusal(regressed(1), regressed(5), metric="mae", max=1, max_drop=0) == ""
    assert "which is 4 worse" in refusal(regressed(5), regressed(1), metric="mae", max_drop=3)
    assert "must be at most 4" in refusal(regressed(5), None, metric="rmse", max=4)


def test_a_version_cannot_pass_by_failing_its_hard_rows():
    old, dodger = classified(range(3)), classified(failed=range(3))
    assert "failed 3 of the 100 rows" in refusal(dodger, old, min=0.99)
    assert "failed 3 of the 100 rows" in refusal(dodger, None, min=0.99)
    assert refusal(dodger, old, min=0.99, max_failed=3) == ""
    # A few rows that the baseline fails too are the file's fault, and many are not.
    assert refusal(dodger, dodger, min=0.99) == ""
    assert "failed 6 of" in refusal(*[classified(failed=range(6))] * 2, min=0.99)
    # Leaving the baseline's mistakes out does not make up for new ones.
    worse = classified(wrong=[50], failed=range(3))
    assert "and 1 for version 1" in refusal(worse, old, max_drop=0, max_failed=3)


def test_a_version_cannot_pass_by_lacking_a_hard_class():
    task = Task("classification", scores="p", classes=("a", "b"))
    answers = line_up(task, ["a", "b", "c"], {"p": np.array([[1, 0], [0, 1], [1, 0.0]])})
    assert "failed 1 of the 3 rows" in refusal(answers, None, metric="log_loss", max=0.1)


def test_the_interval_is_paired_and_seeded():
    random = np.random.default_rng(1)
    truth = random.integers(2, size=400)
    noise = truth + random.normal(size=400)
    logits = noise + 0.2 * truth, noise
    task = Task("classification", scores="p", classes=(0, 1))
    new, old = (line_up(task, truth, {"p": 1 / (1 + np.exp(0.5 - x))}) for x in logits)
    first, second = pair(new, old), pair(new, old)
    add_intervals(first, new, old), add_intervals(second, new, old)
    assert first == second

    area = first.metrics["roc_auc"]
    assert area.paired[::-1] == pytest.approx([roc_auc_score(truth, x) for x in logits])
    assert 0 < area.interval[0] < area.paired[1] - area.paired[0] < area.interval[1]
    # The textbook interval of a paired mean, which is a third as wide as an unpaired one.
    gains = (new.predicted == truth).astype(int) - (old.predicted == truth)
    margin = 1.96 * gains.std() / np.sqrt(400)
    expected = gains.mean() - margin, gains.mean() + margin
    assert first.metrics["accuracy"].interval == pytest.approx(expected, abs=0.004)
