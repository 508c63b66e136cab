"""Tests requirements on the Palmer penguins, while the processes that run a move die."""

import json

import joblib
import pytest

from tests.support.models import config, python_model

pytestmark = pytest.mark.heavy


def api(stack, method, path, **body):
    headers = stack.manage_headers
    return stack.http.request(method, f"/api/v1/models{path}", headers=headers, json=body or None)


def test_a_classifier_is_judged_as_scikit_learn_would(make_stack, tmp_path):
    from sklearn.metrics import f1_score
    from sklearn.tree import DecisionTreeClassifier

    from tests.support.real_tables import penguins

    stack, table = make_stack(BATCHLINE_ALLOW_CODE=1), penguins()
    table = table.sample(frac=1, random_state=0)
    train, test = table[::2], table[1::2]
    features = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm"]
    test.to_csv(file := tmp_path / "Penguins 2009.csv", index=False)
    api(stack, "POST", "", name="birds")
    options = "--dataset", file, "--label", "species", "--metric", "f1", "--min", 0.85
    stack.cli("alias", "require", "birds", "live", *options)

    scores = []
    for depth in (1, 4):
        tree = DecisionTreeClassifier(max_depth=depth, random_state=0)
        joblib.dump(tree.fit(train[features], train["species"]), model := tmp_path / "model.joblib")
        scores.append(f1_score(test["species"], tree.predict(test[features]), average="macro"))
        done = stack.cli("register", "birds", model, "--trust-code", "--alias", "live", check=False)
        refusal = f"f1 on penguins-2009 is {scores[0]:.6g} for version 1, and must be at least 0.85"
        assert (done.returncode, refusal in done.stderr) == (depth == 1, depth == 1), done.stderr

    checked = stack.cli("alias", "check", "birds", "live", 1, "--json", check=False)
    (f1,) = (m for m in json.loads(checked.stdout)["datasets"][0]["metrics"] if m["name"] == "f1")
    assert [f1["candidate"], f1["baseline"]] == pytest.approx(scores, abs=1e-9)
    assert f1["interval"][0] < scores[0] - scores[1] < f1["interval"][1] < 0

    options = "--dataset", file, "--label", "specie", "--metric", "f1", "--min", 0.85
    assert "specie" in stack.cli("alias", "require", "birds", "live", *options, check=False).stderr
    assert api(stack, "GET", "/birds/requirements").json()["count"] == 1


def test_a_move_outlives_its_web_process_and_its_worker(make_stack, tmp_path):
    stack, hold = make_stack(BATCHLINE_ALLOW_CODE=1), tmp_path / "hold"
    predict = f"""
        while 7 in x and os.path.exists({str(hold)!r}):
            open({str(hold)!r} + ".seen", "w").close()
            time.sleep(0.05)
        return {{"y": x}}
    """
    for _ in range(2):
        stack.register("slow", python_model(tmp_path / "slow", predict), config(), trust_code=True)
    (file := tmp_path / "rows.csv").write_text("x,truth\n7,7.5\n8,8\n")
    options = "--dataset", file, "--label", "truth", "--metric", "mae", "--max", 1
    stack.cli("alias", "require", "slow", "live", *options)
    hold.touch()
    mover = stack.start("alias", "set", "slow", "live", 2)
    mover.wait_until(hold.with_suffix(".seen").exists, "the evaluation runs")
    assert api(stack, "PUT", "/slow/aliases/staging", version=1).json()["status"] == "done"

    stack.web.kill(), stack.worker.kill(), hold.unlink()
    stack.start_worker(), stack.start_web()
    mover.wait()
    assert api(stack, "GET", "/slow/aliases/live").json()["version"] == 2, mover.log
