"""Evaluations on a real installation, with scikit-learn as the judge."""

import hashlib
import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn import metrics as sk
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression

import batchline
from batchline.cli import main
from tests.inference.pipelines.graphs import step
from tests.inference.pipelines.served import add_model, add_pipeline, ready, upload
from tests.support.models import linear, linear_onnx, scale_onnx
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def wine(stack, tmp_path_factory):
    """A weak classifier of two classes, and the rows that it has not seen."""
    data = load_wine(as_frame=True).frame
    rows = data[["ash", "hue"]].assign(label=np.where(data["target"] == 1, "sweet", "dry"))
    model = LogisticRegression().fit(rows[::2][["ash", "hue"]], rows["label"][::2])
    folder = tmp_path_factory.mktemp("evaluated")
    ready(
        stack,
        upload(stack, "eval-wine", "model.pkl", pickle.dumps(model), trust_code="true"),
        add_model(stack, "eval-linear", linear_onnx(folder)),
        add_model(stack, "eval-twice", scale_onnx(folder, name="twice.onnx")),
    )
    return model, rows[1::2].assign(cellar=data["target"] % 2).reset_index(drop=True)


@pytest.fixture
def client(stack, wine):
    with batchline.Client(stack.url, stack.manage_key) as client:
        yield client


def judged(model, rows):
    truth, x = rows["label"], rows[["ash", "hue"]]
    said, scores = model.predict(x), model.predict_proba(x)
    return {
        "accuracy": sk.accuracy_score(truth, said),
        "f1": sk.f1_score(truth, said, pos_label="sweet"),
        "roc_auc": sk.roc_auc_score(truth, scores[:, 1]),
        "log_loss": sk.log_loss(truth, scores),
    }


def remotely(stack, *arguments):
    env = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
    return CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)


def test_the_command_stores_scikit_learn_s_metrics_on_the_version(stack, wine, client, tmp_path):
    model, rows = wine
    rows.to_csv(file := tmp_path / "Test 2024.csv", index=False)
    client.edit_version("eval-wine", metrics={"accuracy": 0.1, "test-2024/f1": 0.2})
    arguments = ["evaluate", "eval-wine", str(file), "--label", "label", "--json"]
    found = json.loads(stack.python(f"from batchline.cli import main; main({arguments!r})"))
    matrix, expected = found["metrics"].pop("confusion_matrix"), judged(model, rows)
    assert found["metrics"] == pytest.approx(expected, abs=1e-9)
    said = model.predict(rows[["ash", "hue"]])
    assert matrix == sk.confusion_matrix(rows["label"], said).tolist()
    assert (found["classes"], found["positive"]) == (["dry", "sweet"], "sweet")
    version = client.version("eval-wine")
    stored = {f"test-2024/{name}": value for name, value in found["metrics"].items()}
    assert version["metrics"] == stored | {"accuracy": 0.1, "test-2024/f1": 0.2}
    [summary] = version["evaluations"]
    assert summary["dataset"] == "test-2024"
    assert summary["digest"] == hashlib.sha256(file.read_bytes()).hexdigest()
    assert client.datasets("eval-wine") == []


def test_bad_rows_and_labels_are_counted_and_shown(stack, wine, client, tmp_path):
    rows = wine[1].astype({"ash": object})
    rows["label"] = " " + rows["label"].str.upper()
    rows.loc[0, "ash"], rows.loc[1, "label"], rows.loc[2, "label"] = "oops", "", "rosé"
    rows.to_csv(file := tmp_path / "messy.csv", index=False)
    shown = remotely(stack, "evaluate", "eval-wine", file, "--label", "Label").stdout
    right = judged(wine[0], wine[1][3:])["accuracy"] * 86
    assert "87 of 89 rows" in shown
    assert f"accuracy  {right / 87:.4f}" in shown
    assert "Rows that failed, and are left out: 1 (1 invalid_input)." in shown
    assert "row 1: ash: expected FP64, got 'oops'" in shown
    assert "Rows whose label is empty, and are left out: 1." in shown
    assert "accuracy and f1 only: 1 (1 'rosé')" in shown
    assert "The positive class, which f1 and roc_auc are about, is sweet." in shown
    # Every viewer may read the failed items. This one comes after the evaluation's would have.
    stack.predict("eval-wine", {"ash": "public", "hue": 1})
    failures = wait_until(lambda: client.failures("eval-wine"), "a failure is logged")
    assert ["oops" in str(each) for each in failures] == [False]


def test_a_kept_data_set_is_used_again_by_a_pipeline_and_split(stack, wine, client):
    model, rows = wine
    add_pipeline(stack, "eval-chain", [step("eval-wine")], "eval-wine")
    with pytest.raises(batchline.BadRequest, match="no column 'truth'; the file has ash"):
        client.evaluate("eval-chain", rows, label="truth", save_as="holdout")
    first = client.evaluate("eval-chain", rows, label="label", save_as="holdout")
    assert first["metrics"]["log_loss"] == pytest.approx(judged(model, rows)["log_loss"], abs=1e-9)
    again = client.evaluate("eval-chain@1", "holdout", by="cellar")
    assert (again["metrics"], again["digest"]) == (first["metrics"], first["digest"])
    assert again["steps"] == {"eval-wine": "eval-wine@1"}
    for group, (value, some) in zip(again["groups"], rows.groupby("cellar"), strict=True):
        assert (group["value"], group["rows"]) == (str(value), len(some))
        assert group["metrics"]["accuracy"] == model.score(some[["ash", "hue"]], some["label"])
        assert "roc_auc" in group["undefined"]
    assert "holdout" in remotely(stack, "dataset", "list", "eval-chain").stdout
    listed = remotely(stack, "evaluation", "list", "eval-chain").stdout
    assert [line.split()[3] for line in listed.splitlines()] == ["STATUS", "done", "done", "failed"]
    assert "CELLAR" in remotely(stack, "evaluation", "show", "eval-chain", again["id"][:8]).stdout
    remotely(stack, "dataset", "delete", "eval-chain", "holdout")
    with pytest.raises(batchline.NotFound, match="no file or data set 'holdout'"):
        client.evaluate("eval-chain", "holdout")
    assert not client.evaluation("eval-chain", again["id"])["kept"]


def test_every_format_gives_the_same_metrics(client, tmp_path):
    rows = pd.DataFrame({"x": [1, 2, 3, 600], "y": [2.5, 4.25, 5, 1234.5]})
    rows.to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    rows.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    np.savez(tmp_path / "a.npz", **rows)
    expected = {
        "mae": sk.mean_absolute_error(rows["y"], 2 * rows["x"]),
        "rmse": sk.root_mean_squared_error(rows["y"], 2 * rows["x"]),
        "r2": sk.r2_score(rows["y"], 2 * rows["x"]),
    }
    for file in tmp_path.iterdir():
        found = client.evaluate("eval-twice", file, label="y")
        assert found["metrics"] == pytest.approx(expected, abs=1e-9), file


def test_the_label_never_reaches_the_model(client, tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 4)).round(2)
    rows = np.column_stack([linear(x).argmax(1), x])
    np.savetxt(file := tmp_path / "bare.csv", rows, "%g", ",")
    assert client.evaluate("eval-linear", file, label="1")["metrics"]["accuracy"] == 1
    named = pd.DataFrame(rows[:, :4], columns=["x0", "x1", "x2", "x3"])
    for options in ({}, {"columns": list(named)}):
        with pytest.raises(batchline.BadRequest, match="x0 would feed the input x"):
            client.evaluate("eval-linear", named, label="x0", **options)


@pytest.mark.parametrize(
    ("labels", "message", "remedy"),
    [
        ([0, 1], "may be a number or the score of class 1; set the option --task", []),
        (["cat", "dog"], "has cat, dog; if .* a classifier", ["--classes", "cat,dog"]),
    ],
)
def test_an_unclear_task_says_how_to_choose(stack, wine, tmp_path, labels, message, remedy):
    pd.DataFrame({"x": [0.1, 0.4], "y": labels}).to_csv(file := tmp_path / "two.csv", index=False)
    command = ["evaluate", "eval-twice", file, "--label", "y", "--json"]
    refused = remotely(stack, *command)
    assert refused.exit_code == 1
    assert re.search(message, refused.stderr)
    chosen = json.loads(remotely(stack, *command, "--task", "classification", *remedy).stdout)
    assert chosen["metrics"]["log_loss"] == pytest.approx(-np.log(0.8))
