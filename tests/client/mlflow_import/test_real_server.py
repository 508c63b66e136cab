"""Imports from a real `mlflow server`. The fitted models' own answers are the judge."""

import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import pytest

import batchline
from batchline.client.management import RemoteRegistry
from tests.inference.protocols.environments import python_with
from tests.support.processes import free_port, wait_until

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(1200),
    pytest.mark.xdist_group("mlflow"),
]

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
RISK = "Diabetes Risk"


def python_of(*mlflow):
    """An interpreter with MLflow and the worker's own scikit-learn."""
    return python_with(*mlflow, *(f"{n}=={version(n)}" for n in ("scikit-learn", "skops", "numpy")))


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory, stack):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    python, url = python_of("mlflow>=3"), f"http://127.0.0.1:{port}"
    env = os.environ | QUIET | {"MLFLOW_TRACKING_URI": url}
    env["PATH"] = f"{python.parent}:{env['PATH']}"
    options = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///mlflow.db"
    command = [python, "-m", "mlflow", "server", *options.split()]

    def train(step, python=python):
        script = Path(__file__).with_name("training.py")
        printed = subprocess.check_output([python, "-P", script, step], env=env, cwd=folder)
        return json.loads(printed.splitlines()[-1])

    def call(method, path, **body):
        reply = httpx.request(method, f"{url}/api/2.0/mlflow/{path}", json=body, timeout=60)
        return reply.raise_for_status().json()

    def register_again(number, name):
        found = call("GET", "model-versions/get", name=RISK, version=str(number))["model_version"]
        origin = {"source": found["source"], "model_id": found["source"].removeprefix("models:/")}
        call("POST", "model-versions/create", name=name, **origin)

    server = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True)
    try:
        wait_until(lambda: stack.status_of("/health", url) == 200, "MLflow answers", 300)
        yield SimpleNamespace(
            url=url, train=train, call=call, again=register_again, **train("history")
        )
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def outcomes(events, outcome):
    return {event["subject"]: event["message"] for event in events if event["outcome"] == outcome}


def assert_answers(manager, ref, rows, expected):
    results = manager.predict(ref, pd.DataFrame(rows))
    np.testing.assert_allclose(results.stack("prediction").ravel(), expected, rtol=1e-9)


def test_a_registry_comes_over_and_catches_up(mlflow, stack, manager):
    def run(*arguments):
        done = stack.cli("import", "mlflow", mlflow.url, "--json", *arguments, check=False)
        assert done.stdout, done.stderr
        events = json.loads(done.stdout)
        assert done.returncode == bool(outcomes(events, "failed"))
        return events

    def aliases():
        return manager.model("diabetes-risk")["aliases"]

    events = run()
    failed = outcomes(events, "failed")
    assert sorted(failed) == [
        "broken, MLflow's version 2",
        "broken@1",
        "diabetes-risk, MLflow's version 3",
        "empty",
    ]
    assert "--trust-code" in failed["diabetes-risk, MLflow's version 3"]
    assert "--rename 'Empty=NAME'" in failed["empty"]
    assert "undefined" in str(events)
    model = manager.model("diabetes-risk")
    assert (model["description"], model["tags"]["team"]) == ("Who is at risk", "care")
    assert aliases() == {"champion": 4, "live": 4, "staging": 1}
    first = manager.version("diabetes-risk@1")
    assert (first["metrics"], first["params"]) == (
        {"loss": 0.1},
        {"alpha": "0.1", "solver": "auto"},
    )
    assert (first["description"], first["tags"]["checked_by"]) == ("The first try", "QA")
    assert manager.version("it-s-second")["metrics"] == {"r2": 0.25}
    assert_answers(manager, "it-s-second", mlflow.rows, mlflow.answers["it's-second/1"])

    # With trust, the pickle gets the number that was left for it, and its requirements.
    events = run(RISK, "Empty", "--trust-code", "--rename", "Empty=empty-too")
    assert sorted(outcomes(events, "imported")) == ["diabetes-risk@3", "empty-too"]
    assert aliases()["pickled"] == 3
    assert "tomli-w==1.2.0" in manager.version("diabetes-risk@3")["lock"]["packages"]
    for number in (1, 3, 4):
        expected = mlflow.answers[f"{RISK}/{number}"]
        assert_answers(manager, f"diabetes-risk@{number}", mlflow.rows, expected)
    assert run(RISK, "Empty", "it's-second") == []

    # Both sides change.
    mlflow.again(4, RISK)
    mlflow.call("POST", "registered-models/alias", name=RISK, alias="Champion", version="5")
    mlflow.call("DELETE", "registered-models/alias", name=RISK, alias="pickled")
    for key, value in (("checked by", "Ops"), ("new", "yes")):
        mlflow.call("POST", "model-versions/set-tag", name=RISK, version="1", key=key, value=value)
    manager.set_alias("diabetes-risk", "live", 1)
    manager.edit_version("diabetes-risk@1", tags={"checked_by": "me"}, metrics={"loss": 7})
    events = run(RISK)
    assert sorted(outcomes(events, "kept")) == ["diabetes-risk@1", "diabetes-risk@live"]
    assert aliases() == {"champion": 5, "live": 1, "staging": 1}
    first = manager.version("diabetes-risk@1")
    assert (first["tags"]["checked_by"], first["tags"]["new"]) == ("me", "yes")
    assert first["metrics"] == {"loss": 7}

    manager.delete_version("diabetes-risk@3")
    run(RISK, "--overwrite")
    assert aliases()["live"] == 5
    assert manager.version("diabetes-risk@1")["tags"]["checked_by"] == "Ops"
    assert [each["version"] for each in manager.versions("diabetes-risk")] == [5, 4, 1]


def test_the_client_pages_and_resumes_after_any_step(mlflow, manager, monkeypatch):
    monkeypatch.setattr("batchline.client.mlflow_import.tracking.PAGE_SIZE", 1)
    send, stored = RemoteRegistry.set_import_record, set()

    def interrupted_once(self, name, key, record):
        if (step := json.dumps([key, record])) not in stored:
            stored.add(step)
            raise KeyboardInterrupt
        send(self, name, key, record)

    monkeypatch.setattr(RemoteRegistry, "set_import_record", interrupted_once)
    mlflow.call("POST", "registered-models/create", name="resumed")
    for _ in range(3):
        mlflow.again(1, "resumed")
    for _ in range(20):
        try:
            events = manager.import_mlflow(mlflow.url, ["resumed"])
            break
        except KeyboardInterrupt:
            pass
    assert (len(stored) > 6, outcomes(events, "failed")) == (True, {})
    versions = manager.versions("resumed")
    assert [(each["version"], each["tags"]["mlflow.version"]) for each in versions] == [
        (number, str(number)) for number in (3, 2, 1)
    ]
    assert manager.model("resumed")["aliases"] == {"live": 3}
    assert_answers(manager, "resumed", mlflow.rows, mlflow.answers[f"{RISK}/1"])
    assert "MLFLOW_TRACKING_URI" not in os.environ


def test_a_model_that_mlflow_2_logged_comes_over(mlflow, manager):
    trained = mlflow.train("with_mlflow_2", python_of("mlflow-skinny==2.22.*", "pandas"))
    assert outcomes(manager.import_mlflow(mlflow.url, "old", trust_code=True), "failed") == {}
    assert manager.version("old@1")["metrics"] == {"loss": 0.5}
    assert_answers(manager, "old", trained["rows"], trained["answers"]["old/1"])


def test_mistakes_are_named_and_no_password_is_shown(mlflow, manager, monkeypatch):
    with pytest.raises(batchline.NotFound, match="no registered model 'absent'"):
        manager.import_mlflow(mlflow.url, ["absent"])
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(batchline.BatchlineError, match="MLflow at") as raised:
        manager.import_mlflow(f"{mlflow.url.replace('//', '//me:secret@')}/not-here")
    assert "secret" not in str(raised.value)


def test_a_server_that_wants_credentials_gets_those_of_mlflows_variables(manager, monkeypatch):
    class Guard(BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.headers["Authorization"] == "Bearer right"
            self.send_response(200 if known else 401)
            self.end_headers()
            self.wfile.write(b"{}" if known else b"You are not authenticated.")

    with HTTPServer(("127.0.0.1", 0), Guard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(batchline.BatchlineError, match="MLFLOW_TRACKING_TOKEN"):
            manager.import_mlflow(url)
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "right")
        assert manager.import_mlflow(url) == []
        server.shutdown()
