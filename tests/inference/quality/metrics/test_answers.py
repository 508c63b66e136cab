"""Finding the task in a signature, and matching labels to answers."""

import numpy as np
import pyarrow as pa
import pytest

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import BadRequest
from inference.jobs.readers.numbers import Notation
from inference.quality.metrics.answers import Outcome, line_up
from inference.quality.metrics.measures import measure
from inference.quality.metrics.tasks import Task, find_task

C = "classification"
RANKED = [("labels", "STRING", (-1,), ("a", "b", "c")), ("scores", "FP32", (-1,))]


def task_of(outputs, **choices):
    specs = (TensorSpec(*each[:3], classes=(each[3:] or [()])[0]) for each in outputs)
    return find_task(Signature(outputs=tuple(specs)), **choices)


@pytest.mark.parametrize(
    ("outputs", "choices", "task"),
    [
        ([("prediction", "FP64", ())], {}, Task("regression", "prediction")),
        ([("variable", "FP32", (1,))], {}, Task("regression", "variable")),
        ([("prediction", "STRING", ())], {}, Task(C, "prediction")),
        ([("n", "INT64", ())], {"kind": "regression"}, Task("regression", "n")),
        ([("y", "FP32", (3,))], {}, Task(C, scores="y", classes=(0, 1, 2))),
        ([("probability", "FP32", ())], {}, Task(C, scores="probability", classes=(0, 1))),
        ([("y", "FP32", ())], {"kind": C}, Task(C, scores="y", classes=(0, 1))),
        ([("a", "FP32", ()), ("b", "FP32", ())], {"output": "b"}, Task("regression", "b")),
        (RANKED, {}, Task(C, "labels", "scores", True, ("a", "b", "c"))),
        (
            [("label", "FP64", (), (0.0, 1.0)), ("probabilities", "FP64", (2,), (0.0, 1.0))],
            {},
            Task(C, "label", "probabilities", classes=(0.0, 1.0)),
        ),
        (
            [("class_index", "INT64", ()), ("probabilities", "FP64", (2,))],
            {"classes": ["no", "yes"]},
            Task(C, "class_index", "probabilities", classes=(0, 1), names=("no", "yes")),
        ),
        (
            [("output_label", "INT64", ()), ("output_probability", "FP32", (3,))],
            {},
            Task(C, "output_label", "output_probability"),
        ),
    ],
)
def test_the_task_is_found_in_the_signature(outputs, choices, task):
    assert task_of(outputs, **choices) == task


@pytest.mark.parametrize(
    ("outputs", "choices", "message"),
    [
        ([("a", "FP32", ()), ("b", "FP32", ())], {}, "any of a, b may be .* option `output`"),
        ([("a", "FP32", ())], {"output": "b"}, "no output 'b'; it has a"),
        ([("embedding", "FP32", (384,))], {}, "neither a class nor a number"),
        ([("prediction", "FP64", (2,))], {}, "may be several targets"),
        ([("label", "INT64", (3,))], {}, "only one class or number a row"),
        ([*RANKED, ("boxes", "FP32", (-1, 4))], {}, "finds objects or spans"),
        ([("labels", "STRING", (-1,), ("s",)), RANKED[1]], {}, "set the option `task`"),
        (RANKED, {"positive": "a"}, "expected one of two classes"),
        (RANKED, {"classes": ["0", "1"]}, "one for each class: a, b, c"),
        ([("y", "FP32", ())], {"positive": "1"}, "a regression has no classes"),
    ],
)
def test_an_unclear_task_is_refused_with_the_way_to_choose(outputs, choices, message):
    with pytest.raises(BadRequest, match=message):
        task_of(outputs, **choices)


@pytest.mark.parametrize(
    ("classes", "labels", "matched"),
    [
        ((0, 1), ["1", "1.0", " 0 ", "TRUE", "False", "1,0", "yes", "WAHR"], "11010111"),
        ((0, 1), [True, False], "10"),
        ((False, True), [1.0, 0.0], "10"),
        ((0.0, 10**10), [1e10, -0.0], "10"),
        (("Gentoo", "Été chaud"), [" gentoo", "E\u0301TÉ\u00a0 CHAUD"], "01"),
        (("a", "A", "None"), ["A", " a ", "None", "none"], "1022"),
        (("x", "y"), pa.array(["y", "x"]).dictionary_encode(), "10"),
    ],
)
def test_labels_match_their_class_however_they_were_saved(classes, labels, matched):
    answers = line_up(Task(C, "y", classes=classes), labels, {"y": [classes[0]] * len(labels)})
    assert "".join(map(str, answers.truth)) == matched
    assert answers.count(Outcome.JUDGED) == len(labels)


def test_failed_rows_and_empty_and_unknown_labels_are_told_apart():
    labels = ["a", "a", "", " NA", None, "Z", "z ", "b"]
    said = ["a", None, "a", "a", "a", "a", "a", "b"]
    scores = [[1, 0], None, *[[1, 0]] * 5, [np.nan, 1]]
    answers = line_up(Task(C, "y", "p", classes=("a", "b")), labels, {"y": said, "p": scores})
    assert answers.outcomes.tolist() == [0, 1, 2, 2, 2, 3, 3, 1]
    assert answers.unknown_labels == {"Z": 1, "z ": 1}


def test_a_regressor_s_labels_are_read_in_the_file_s_notation():
    labels, said = ["1.234,5", "\u22122,5", "n/a", "abc", "1"], [[0.0]] * 4 + [None]
    answers = line_up(Task("regression", "y"), labels, {"y": said}, Notation(",", True))
    assert answers.truth[:2].tolist() == [1234.5, -2.5]
    assert answers.outcomes.tolist() == [0, 0, 2, 3, 1]
    assert answers.usable.sum() == 2


@pytest.mark.parametrize(
    ("classes", "chosen", "positive"),
    [
        (("ham", "spam"), "", 1),
        (("yes", "no"), "", 0),
        ((1, 2), "", 0),
        ((-1, 1), "", 1),
        ((0, 1), "false", 0),
        ((0, 1, 2), "", None),
    ],
)
def test_the_positive_class(classes, chosen, positive):
    task = Task(C, "y", classes=classes, positive=chosen)
    assert line_up(task, classes, {"y": classes}).positive == positive


def test_ranked_scores_are_put_in_order_unless_a_top_k_cut_them():
    task = task_of(RANKED)
    labels, scores = [["c", "a", "b"], None, ["a", "b", "c"]], [[0.5, 0.3, 0.2], None, [1, 0, 0]]
    whole = line_up(task, ["c", "a", "b"], {"labels": labels, "scores": scores})
    assert whole.scores.tolist() == [[0.3, 0.2, 0.5], [0, 0, 0], [1, 0, 0]]
    cut = line_up(task, ["c"], {"labels": [["c", "a"]], "scores": [[0.5, 0.3]]})
    values, undefined = measure(cut)
    assert values == {"accuracy": 1, "f1": 1}
    assert "not all 3; raise `top_k`" in undefined["log_loss"]


def test_classes_that_are_not_listed_are_ordered_by_the_answers_or_not_at_all():
    task, scores = Task(C, "y", "p"), np.array([[0.1, 0.9, 0], [0.8, 0.1, 0.1]])
    found = line_up(task, ["ant", "bee"], {"y": ["ant", "cat"], "p": scores})
    assert found.classes == ("cat", "ant", "bee")
    assert measure(found).values["log_loss"] == pytest.approx(-np.log([0.9, 0.1]).mean())
    unclear = line_up(task, ["ant", "cat"], {"y": ["ant", "cat"], "p": scores})
    assert "which class each score is for" in measure(unclear).undefined["roc_auc"]


def test_logits_choose_the_class_and_give_no_log_loss():
    one = line_up(task_of([("logit", "FP32", ())]), [1, 0], {"logit": [0.2, -3.0]})
    assert measure(one).values == {"accuracy": 1, "f1": 1, "roc_auc": 1}
    two = line_up(task_of([("y", "FP32", (2,))]), [1, 0], {"y": [[0, 0.2], [9.0, 5]]})
    assert measure(two).values == {"accuracy": 1, "f1": 1}


@pytest.mark.parametrize("said", [[0.0, 1.0, 2.0], [-0.3, 0.2, 1.5], [0.2, 0.6, 0.9]])
def test_one_float_is_a_class_a_margin_or_a_probability_by_its_values(said):
    labels = [0, 1, 2 if said[2] == 2 else 1]
    answers = line_up(task_of([("y", "FP32", ())], kind=C), np.array([labels]).T, {"y": said})
    assert measure(answers).values["accuracy"] == 1
    assert ("log_loss" in measure(answers).values) == (said[0] > 0)
