"""A newcomer's likeliest mistakes each get a message that says what to do next.

Those that stop a server from starting, such as a busy port, are in test_start_errors.py.
"""

import pytest
from click.testing import CliRunner

from batchline.checks import check_namesakes
from batchline.cli import main
from tests.support import models
from tests.support.processes import free_port

ROW = [1, 2, 3, 4]


@pytest.fixture(scope="module")
def name(stack, tmp_path_factory):
    stack.register("newcomer", models.linear_onnx(tmp_path_factory.mktemp("newcomer")))
    return "newcomer"


@pytest.fixture
def told(stack, tmp_path, monkeypatch):
    """The one line that a failing command prints."""
    monkeypatch.chdir(tmp_path)
    models.linear_onnx(tmp_path)

    def run(line, **variables):
        env = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key} | variables
        result = CliRunner().invoke(main, line, env=env, catch_exceptions=False)
        assert result.exit_code
        return result.stderr.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("regsiter m model.onnx", "Did you mean 'register'?"),
        ("register m modle.onnx", "modle.onnx: no such file or folder; check the path"),
        ("register m rows.csv", "give a model such as model.onnx"),
        ("register newcomer-cut cut.onnx", "export or copy it again"),
        ("register MyModel model.onnx", "use a lower-case letter"),
        ("register m model.pkl", "say so with --trust-code"),
        (
            "register newcomer-gpu model.onnx --config pool.yaml --timeout 0",
            "start `batchline worker --pool newcomers`",
        ),
        ("register m model.onnx --config pip.yaml", "expected a requirement such as"),
    ],
)
def test_a_wrong_command(stack, told, tmp_path, line, advice):
    files = {"rows.csv": "a\n1", "cut.onnx": "a", "model.pkl": "a", "pool.yaml": "pool: newcomers"}
    models.write_files(tmp_path, files | {"pip.yaml": "environment: {requirements: [-U]}"})
    assert advice in told(line)
    # Or the shared server would report a pool with no worker from now on.
    stack.http.delete("/api/v1/models/newcomer-gpu", headers=stack.manage_headers)


def test_a_wrong_key_or_address(stack, told):
    line = "register m model.onnx"
    assert "`batchline key create` makes one" in told(line, BATCHLINE_API_KEY="nope")
    assert "--scope manage` makes one" in told(line, BATCHLINE_API_KEY=stack.key)
    assert "check the address" in told(line, BATCHLINE_URL=f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("ref", "body", "advice"),
    [
        ("newcomr", {"items": [{"inputs": {"x": ROW}}]}, "`batchline status` lists the models"),
        ("newcomer@prod", {"items": [{"inputs": {"x": ROW}}]}, "`batchline status` shows"),
        ("newcomer", {"items": [{"inputs": {"x": [ROW]}}]}, "give each row as an item"),
        ("newcomer", {"items": [{"inputs": {"x": [1]}}]}, "expected shape [4], got [1]"),
        ("newcomer", {"items": [{"inputs": {"input": ROW}}]}, "unknown name; expected x"),
        ("newcomer", {"items": [{"x": ROW}]}, 'an item is {"inputs": {…}}'),
        ("newcomer", {"instances": [ROW]}, 'such as {"items": [{"inputs": {…}}]}'),
    ],
)
def test_a_wrong_request(stack, name, ref, body, advice):
    reply = stack.http.post(f"/api/v1/models/{ref}/predict", json=body).json()
    assert advice in reply.get("results", [reply])[0]["error"]["message"]


def test_a_request_that_no_worker_takes(stack, name, tmp_path):
    ref = stack.register(name, models.linear_onnx(tmp_path))
    path, manage = f"/api/v1/models/{name}/versions/2", {"headers": stack.manage_headers}
    stack.http.patch(path, json={"config": {"pool": "newcomers"}}, **manage).raise_for_status()
    reply = stack.predict(ref, {"x": ROW}, timeout_ms=50)
    stack.http.delete(path, **manage)
    assert "`batchline status` that a worker runs" in reply.text


def test_the_unrelated_inference_distribution_is_named(tmp_path, monkeypatch):
    assert check_namesakes() == []
    models.write_files(tmp_path, {"inference-1.0.dist-info/METADATA": "Name: inference\n"})
    monkeypatch.syspath_prepend(tmp_path)
    (warning,) = check_namesakes()
    assert "'inference'" in warning.msg
    assert "an environment of its own" in warning.hint
