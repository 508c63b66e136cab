"""The metrics that labels give, with scikit-learn as the judge."""

from datetime import timedelta
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from django.utils import timezone
from sklearn import metrics
from sklearn.datasets import load_diabetes, load_wine
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB

from batchline.core.errors import ModelError
from batchline.core.request_ids import new_id
from inference.models import FeedbackLabel, LogFile, ModelQuality
from inference.quality.feedback import child, label_files, labels, matching, refresh
from inference.quality.log.erasure import erase
from registry.models import AliasMove, Evaluation
from tests.support.feedback import answer, classifier, quality, regressor, send
from tests.support.models import tensor
from tests.support.prediction_log import bare_version, log_items

pytestmark = pytest.mark.usefixtures("store")


def ago(**time):
    return timezone.now() - timedelta(**time)


def counts(found):
    return tuple(found["labels"][name] for name in ("matched", "unmatched", "ambiguous"))


def test_a_classifiers_metrics_are_scikit_learns_in_all_and_on_each_day(monkeypatch):
    monkeypatch.setattr(matching, "_BATCH_BYTES", 1)
    monkeypatch.setattr(matching, "_PAGE_ROWS", 50)
    x, y = load_wine(return_X_y=True)
    names, version = np.array(["a", "b", "c"]), classifier(classes="abc")
    scores, truth = GaussianNB().fit(x[:, :2], y).predict_proba(x[:, :2]), names[y]
    said, ids = names[scores.argmax(1)], np.array([new_id() for _ in y])
    days = [np.arange(0, len(y), 2), np.arange(1, len(y), 2)]
    for age, rows in zip((3, 1), days, strict=True):
        outputs = {"label": said[rows], "probabilities": scores[rows]}
        errors = {0: ModelError("no")}
        log_items(version, {}, outputs, request_ids=[*ids[rows]], at=ago(days=age), errors=errors)
    answer_without_label = {"label": ["a"], "probabilities": [[1, 0, 0]]}
    log_items(version, {}, answer_without_label, at=ago(days=1))
    order = np.random.default_rng(0).permutation(len(y))
    send(version, ids[order].tolist(), ["c"] * len(y))
    send(version, ids[order].tolist(), [each.upper() for each in truth[order]])

    def expected(rows):
        return {
            "accuracy": metrics.accuracy_score(truth[rows], said[rows]),
            "f1": metrics.f1_score(truth[rows], said[rows], average="macro"),
            "roc_auc": metrics.roc_auc_score(truth[rows], scores[rows], multi_class="ovr"),
            "log_loss": metrics.log_loss(truth[rows], scores[rows]),
        }

    (found,) = quality(version)["versions"]
    assert [found[n] for n in ("logged", "labelled", "evaluated", "failed")] == [179, 178, 176, 2]
    assert found["metrics"] == pytest.approx(expected(np.arange(2, len(y))), abs=1e-9)
    assert [(day["logged"], day["failed"]) for day in found["days"]] == [(89, 1), (90, 1)]
    assert found["days"][0]["time"] == f"{ago(days=3):%Y-%m-%d}T00:00:00Z"
    for period in ("days", "hours"):
        for one, rows in zip(found[period], days, strict=True):
            assert one["metrics"] == pytest.approx(expected(rows[1:]), abs=1e-9)


def test_a_regressors_metrics_leave_out_and_show_a_label_that_is_no_number():
    x, y = load_diabetes(return_X_y=True)
    version, said = regressor(), Ridge().fit(x, y).predict(x)
    ids = log_items(version, {}, {"prediction": said})
    send(version, ids, ["high", *y[1:].tolist()])
    found = quality(version)
    assert found["versions"][0]["metrics"] == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(y[1:], said[1:]),
            "rmse": metrics.root_mean_squared_error(y[1:], said[1:]),
            "r2": metrics.r2_score(y[1:], said[1:]),
        },
        abs=1e-9,
    )
    assert [(odd["problem"], odd["label"]) for odd in found["odd_labels"]] == [("unknown", "high")]


@pytest.mark.parametrize(
    ("output", "said", "sent", "option"),
    [
        (tensor("y"), [-2.5, 3.0], [0, 1], "task"),
        (tensor("risk_score"), [120.0, 7.5, 1.0], [118, 9, 1], "task"),
        (tensor("probabilities", shape=[2]), [[0.9, 0.1], [0.2, 0.8]], [1, 2], "classes"),
    ],
)
def test_labels_that_leave_a_doubt_give_no_metrics_and_say_why(output, said, sent, option):
    version = bare_version("m", {"inputs": [tensor("x")], "outputs": [output]})
    send(version, log_items(version, {}, {output["name"]: said}), sent)
    (found,) = quality(version)["versions"]
    assert (found["labelled"], found["metrics"]) == (len(sent), {})
    assert f"the option `{option}`" in found["notes"][0]


def test_a_label_waits_for_its_item_and_is_shown_until_then():
    version, id = classifier(), new_id()
    send(version, [id], [True])
    found = quality(version)
    assert counts(found) == (0, 1, 0)
    assert found["odd_labels"][0]["request_id"] == id
    assert not refresh.is_outdated(refresh.state_of(version.model))
    answer(version, ["yes"], request_ids=[id])
    assert refresh.is_outdated(refresh.state_of(version.model))
    found = quality(version)
    assert counts(found) == (1, 0, 0)
    assert found["versions"][0]["metrics"]["accuracy"] == 1


def test_one_id_is_enough_only_if_it_tells_the_item():
    version = classifier()
    answer(version, ["yes", "no"], item_ids=["order-1", "again"], key="k")
    (alone,) = answer(version, ["no"], item_ids=["again"])
    (shared,) = answer(version, ["no", "no"], request_ids=[new_id()])
    answer(version, ["yes"], client_ids=["v2-call"])
    send(version, [alone, shared], ["no", "no"], id=None)
    for id in ("order-1", "again", "v2-call"):
        send(version, [None], ["yes"], id=id)
    found = quality(version)
    assert counts(found) == (3, 0, 2)
    assert {odd["id"] or odd["request_id"] for odd in found["odd_labels"]} == {"again", shared}
    assert found["versions"][0]["evaluated"] == 3
    assert found["versions"][0]["metrics"]["accuracy"] == 1


def test_a_position_is_no_id_once_several_requests_have_such_ids():
    version = classifier()
    answer(version, ["yes"] * 3, request_ids=[new_id()])
    send(version, [None], ["yes"], id="2")
    assert counts(quality(version)) == (1, 0, 0)
    answer(version, ["yes"])
    assert counts(quality(version)) == (0, 0, 1)


def test_a_position_is_no_id_either_if_each_version_has_one_such_request():
    first, second = classifier(), classifier()
    ids = answer(first, ["yes"])
    answer(second, ["no"], request_ids=ids, source="shadow")
    send(first, [None], ["yes"])
    assert counts(quality(first)) == (1, 0, 0)
    answer(classifier(), ["no"])
    assert counts(quality(first)) == (0, 0, 1)


def test_a_label_does_not_pass_to_a_later_item_that_has_the_same_id():
    version = classifier()
    answer(version, ["yes"], item_ids=["ann"], at=ago(days=9))
    send(version, [None], ["yes"], id="ann")
    FeedbackLabel.objects.update(received_at=ago(days=8))
    answer(version, ["no"], item_ids=["ann"])
    assert quality(version)["versions"][0]["metrics"]["accuracy"] == 1
    LogFile.objects.update(keep=timedelta(days=5))
    assert quality(version)["versions"][0]["labelled"] == 0
    assert not FeedbackLabel.objects.exists()


def test_the_later_of_two_items_or_rows_wins_however_each_names_the_item(tmp_path):
    version, path = classifier(), tmp_path / "a.csv"
    (id,) = answer(version, ["yes"], item_ids=["a"])
    for last in ("yes", "no"):
        for ways in permutations([(id, "a"), (id, ""), ("", "a")]):
            rows = zip(ways, ("maybe", "maybe", last), strict=True)
            items = [{"request_id": r, "id": i, "label": label} for (r, i), label in rows]
            if last == "yes":
                labels.take_items(version.model, items)
            else:
                pd.DataFrame(items).to_csv(path, index=False)
                label_files.take_file(version.model, path, path.name, {})
            (found,) = quality(version)["versions"]
            assert (found["unknown"], found["metrics"]["accuracy"]) == (0, last == "yes")


def test_labels_that_find_no_item_leave_room_for_those_that_do(monkeypatch):
    monkeypatch.setattr(refresh, "MAX_UNMATCHED", 2)
    version, strays = classifier(), [new_id() for _ in range(4)]
    ids = answer(version, ["yes"])
    send(version, ids + strays, ["yes"] * 5)
    assert counts(quality(version)) == (1, 4, 0)
    FeedbackLabel.objects.update(received_at=ago(hours=1))
    assert counts(quality(version)) == (1, 2, 0)
    assert {label.request_id for label in FeedbackLabel.objects.all()} == {*ids, *strays[2:]}


def test_a_key_that_only_predicts_names_by_an_id_alone_only_its_own_items():
    version = classifier()
    answer(version, ["yes"], item_ids=["7"], key="first")
    answer(version, ["no"], item_ids=["7"], key="second")
    send(version, [None], ["no"], id="7", key="second")
    send(version, [None], ["yes"], id="7", key="third")
    found = quality(version)
    assert counts(found) == (1, 1, 0)
    assert found["versions"][0]["metrics"]["accuracy"] == 1


def test_the_later_label_wins_however_each_names_the_item():
    version = classifier()
    ids = answer(version, ["yes"], item_ids=["a"])
    for request_ids, id, label in ((ids, "a", "no"), ([None], "a", "yes"), (ids, "a", "no")):
        send(version, request_ids, [label], id=id)
        (found,) = quality(version)["versions"]
        assert (found["evaluated"], found["metrics"]["accuracy"]) == (1, label == "yes")
    labels.store(version.model, [labels.checked(ids[0], "a", "yes")], revisions=[1])
    assert quality(version)["versions"][0]["metrics"]["accuracy"] == 0


def test_an_item_whose_caller_asked_for_fewer_outputs_has_not_failed():
    version = classifier()
    ids = answer(version, ["yes", "no"]) + log_items(version, {}, {"label": ["no"]})
    ids += log_items(version, {}, {"probabilities": [[0.5, 0.5]]})
    send(version, ids, ["yes", "no", "yes", "no"])
    (found,) = quality(version)["versions"]
    assert (found["evaluated"], found["failed"], found["without_output"]) == (3, 0, 1)
    expected = {"accuracy": 2 / 3, "f1": 2 / 3, "roc_auc": 1, "log_loss": -np.log(0.8)}
    assert found["metrics"] == pytest.approx(expected)


def test_a_version_is_judged_with_the_options_of_an_evaluation():
    signature = {"inputs": [tensor("x")], "outputs": [tensor("a"), tensor("b")]}
    first, second = bare_version("m", signature), bare_version("m", signature)
    send(second, log_items(second, {}, {"a": [1], "b": [5]}), [4])
    (found,) = quality(second)["versions"]
    assert found["labelled"] == 1
    assert "any of a, b may be the prediction" in found["notes"][0]
    options = '{"label": "y", "output": "b"}'
    row = Evaluation.objects.create(version=first, status="done", prefix="p", options_json=options)
    (found,) = quality(second)["versions"]
    assert (found["metrics"]["mae"], found["evaluation"]) == (1, row.uid)


def test_a_shadow_and_its_champion_are_compared_on_the_same_items():
    champion, shadow = classifier(), classifier()
    ids = answer(champion, ["yes", "no", "no", "no"])
    answer(shadow, ["yes", "yes"], request_ids=ids[:2], source="shadow")
    send(champion, ids, ["yes"] * 4)
    found = quality(champion)
    assert counts(found) == (4, 0, 0)
    assert [each["metrics"]["accuracy"] for each in found["versions"]] == [1, 0.25]
    (pair,) = found["challengers"]
    sides = [pair["champion"], pair["challenger"]]
    assert [(s["version"], s["evaluated"], s["metrics"]["accuracy"]) for s in sides] == [
        (1, 2, 0.5),
        (2, 2, 1),
    ]


def test_a_canary_is_compared_for_as_long_as_it_ran_whatever_its_share():
    champion, canary = classifier(), classifier()
    for kind, hours in (("canary", 9), ("canary", 5), ("canary_end", 2)):
        move = {"kind": kind, "status": "done", "finished_at": ago(hours=hours), "challenger": 2}
        AliasMove.objects.create(model=champion.model, alias="live", to_number=1, **move)
    ids = answer(canary, ["yes"], at=ago(hours=7))
    for hours, said in ((10, "no"), (7, "yes"), (3, "no"), (1, "no")):
        ids += answer(champion, [said], at=ago(hours=hours))
    send(champion, ids, ["yes"] * 5)
    (pair,) = quality(champion)["challengers"]
    sides = [pair["champion"], pair["challenger"]]
    assert [(s["evaluated"], s["metrics"]["accuracy"]) for s in sides] == [(2, 0.5), (1, 1)]


def test_the_oldest_items_are_left_out_and_counted_if_memory_is_short(monkeypatch):
    monkeypatch.setattr(matching, "MAX_MATCHED_BYTES", 1000)
    version = classifier()
    ids = answer(version, ["no"] * 50, at=ago(days=1)) + answer(version, ["yes"] * 50)
    send(version, ids, ["yes"] * 100)
    (found,) = quality(version)["versions"]
    assert found["metrics"]["accuracy"] == 1
    assert f"its {100 - found['labelled']} oldest" in found["notes"][0]


def test_labels_go_with_their_items_and_with_their_model(redis_client):
    version, other = classifier(), classifier("other")
    ids = answer(version, ["yes"] * 4, item_ids=["a", "b", "c", "d"])
    send(other, ids[:1], ["yes"], id="a")
    for request_id, id in ((ids[0], "a"), (None, "b"), (ids[2], None), (ids[3], "d")):
        send(version, [request_id], ["yes"], id=id)
    erase(version.model, [ids[0], ids[1], "c"])
    assert [*version.model.labels.values_list("item_id", flat=True)] == ["d"]
    assert quality(version)["versions"][0]["labelled"] == 1
    version.model.versions.all().delete()
    version.model.delete()
    assert [label.model for label in FeedbackLabel.objects.all()] == [other.model]


def test_a_label_expires_with_its_item_or_after_waiting_as_long():
    version, waiting, forgotten = classifier(keep_days=5), new_id(), new_id()
    old, new = answer(version, ["no"], at=ago(days=3)), answer(version, ["no"])
    send(version, [*old, *new, waiting, forgotten], ["no"] * 4)
    assert counts(quality(version)) == (2, 2, 0)
    LogFile.objects.update(keep=timedelta(days=2))
    FeedbackLabel.objects.filter(request_id__in=[forgotten, *new]).update(received_at=ago(days=6))
    assert counts(quality(version)) == (1, 1, 0)
    assert {label.request_id for label in FeedbackLabel.objects.all()} == {*new, waiting}


def test_the_background_computes_what_is_outdated_and_then_rests(monkeypatch):
    ran, version = [], classifier()
    monkeypatch.setattr(child, "_run", lambda model, _: ran.append(refresh.compute(model)))
    send(version, answer(version, ["yes"]), ["yes"])
    for _ in range(2):
        assert child.tend()
        assert len(ran) == 1
        assert not refresh.is_outdated(ModelQuality.objects.get())
        ModelQuality.objects.update(due_at=ago(seconds=1))
    send(version, [new_id()], ["yes"])
    ModelQuality.objects.update(due_at=ago(seconds=-60))
    assert not child.tend()
    ModelQuality.objects.update(due_at=ago(seconds=1))
    assert child.tend()
    assert len(ran) == 2
