"""Registering and releasing on a running server, through its API and the remote CLI."""

import contextlib
import hashlib
import pickle
import shutil
import socket

import onnx
import pytest

from tests.support.models import config, linear_onnx, python_model, scale_onnx, write_files
from tests.support.probe import results
from tests.support.processes import free_port


@pytest.fixture
def remote(stack, tmp_path):
    """The CLI on another machine: it has an address, a key and no home."""
    home = tmp_path / "no-home"

    def run(*arguments, check=True, **variables):
        env = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
        return stack.cli(*arguments, check=check, env=env | {"BATCHLINE_HOME": home} | variables)

    yield run
    assert not home.exists(), "a remote command loaded the server's settings"


def post(stack, name, **request):
    url = f"/api/v1/models/{name}/versions"
    return stack.http.post(url, headers=stack.manage_headers, **request)


def settled(stack, accepted):
    assert accepted.status_code == 202, accepted.text

    def version():
        return stack.http.get(accepted.headers["Location"], headers=stack.manage_headers).json()

    stack.up.wait_until(lambda: version()["status"] != "pending", "a worker has tried it")
    return version()


def answer(stack, ref):
    return stack.predict(ref, {"x": 1}).json()["results"][0]["outputs"]["y"]


def test_the_remote_cli_registers_releases_and_rolls_back(stack, remote, tmp_path):
    scale_onnx(tmp_path / "one", factor=2)
    reading = 'self.factor = float((path / "data" / "facteur é.txt").read_text())'
    python_model(tmp_path / "two", 'return {"y": inputs["x"] * self.factor}', reading)
    write_files(tmp_path, {"two/data/facteur é.txt": "5", "c.yaml": str(config())})

    assert remote("register", "far", tmp_path / "one/model.onnx").stdout == "far@1\n"
    options = ["--config", tmp_path / "c.yaml", "--trust-code", "--alias", "live"]
    assert remote("register", "far", tmp_path / "two", *options).stdout == "far@2\n"
    assert answer(stack, "far") == 5
    assert remote("alias", "rollback", "far", "live").stdout == "far@1\n"
    assert answer(stack, "far") == 2


def test_the_remote_cli_makes_and_revokes_keys(stack, remote):
    options = ["--scope", "manage", "--model", "none", "--expires", "2999-01-01"]
    key = remote("key", "create", "far/key", *options).stdout.strip()
    refused = remote("alias", "set", "other", "live", 1, check=False, BATCHLINE_API_KEY=key)
    assert refused.stderr == "Error: this key may not use the model 'other'\n"
    remote("key", "revoke", "far/key")
    reply = stack.http.get("/api/v1/models", headers={"Authorization": f"Bearer {key}"})
    assert reply.status_code == 401


def test_a_rotated_key_keeps_its_stored_results_and_jobs(stack, remote, tmp_path):
    stack.register("rotating", scale_onnx(tmp_path))
    old = remote("key", "create", "rotating").stdout.strip()

    def call(key, method, path, **request):
        return stack.http.request(
            method, path, headers={"Authorization": f"Bearer {key}"}, **request
        )

    items, rows = {"items": [{"inputs": {"x": 4}}]}, {"file": ("rows.csv", "x\n1\n")}
    stored = call(old, "POST", "/api/v1/models/rotating/requests", json=items).headers["Location"]
    job = call(old, "POST", "/api/v1/jobs", data={"model": "rotating"}, files=rows)

    def statuses(key):
        return {call(key, "GET", path).status_code for path in (stored, job.headers["Location"])}

    new = remote("key", "rotate", "rotating").stdout.strip()
    assert results(call(new, "GET", stored, params={"wait": 60})) == [8]
    assert [*map(statuses, (old, new, stack.key))] == [{200}, {200}, {404}]
    newest = remote("key", "rotate", "rotating", "--grace", 0).stdout.strip()
    assert [*map(statuses, (old, new, newest))] == [{401}, {401}, {200}]


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("localhost:8000", "BATCHLINE_URL: expected an address"),
        ("http://127.0.0.1:{free}", "no answer from"),
        ("{stack}/elsewhere", "not a batchline reply"),
    ],
)
def test_a_wrong_address_is_one_line(stack, remote, url, reason):
    url = url.format(free=free_port(), stack=stack.url)
    result = remote("key", "revoke", "k", check=False, BATCHLINE_URL=url)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert reason in result.stderr


def test_a_signature_that_disagrees_with_the_file_fails_the_version(stack, tmp_path):
    linear_onnx(tmp_path / "source")
    write_files(tmp_path, {"c.yaml": str(config("INT64", [4]))})
    arguments = ["disagrees", tmp_path / "source", "--config", tmp_path / "c.yaml"]
    result = stack.cli("register", *arguments, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "disagrees@1 failed" in result.stderr
    assert "FP32" in result.stderr


def test_a_pickle_named_onnx_fails_without_running_and_its_file_is_deleted(stack, tmp_path):
    marker = tmp_path / "ran"

    class LeavesAMarker:
        def __reduce__(self):
            return open, (str(marker), "w")

    reply = post(stack, "pickled", files={"file": ("model.onnx", pickle.dumps(LeavesAMarker()))})
    assert_failed_and_gone(stack, reply, "ONNX")
    assert not marker.exists()


@pytest.mark.parametrize("relative", [True, False])
def test_external_data_outside_the_folder_is_not_followed(stack, tmp_path, relative):
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    linear_onnx(tmp_path, **options)
    # The weights are really there, so only the refusal keeps this model from working.
    outside = shutil.copy(tmp_path / "weights", stack.home / "outside")
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    for weights in model.graph.initializer:
        (entry,) = (entry for entry in weights.external_data if entry.key == "location")
        entry.value = "../../outside" if relative else str(outside)
    reply = post(stack, "outside", files={"file": ("model.onnx", model.SerializeToString())})
    assert_failed_and_gone(stack, reply, "outside")


def assert_failed_and_gone(stack, accepted, reason):
    version = settled(stack, accepted)
    assert (version["status"], version["artifact"]) == ("failed", None)
    assert reason in version["error"]

    def kept():
        files = (stack.home / "artifacts").glob("*/model.onnx")
        return [file for file in files if _digest(file) == accepted.json()["artifact"]["digest"]]

    stack.up.wait_until(lambda: not kept(), "its file is deleted")


def _digest(file):
    with contextlib.suppress(FileNotFoundError):
        return f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"


def test_a_server_path_or_a_url_is_no_source(stack, tmp_path):
    scale_onnx(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/model.onnx"
        for source in (str(tmp_path / "model.onnx"), (tmp_path / "model.onnx").as_uri(), url):
            for request in (
                {"json": {"source": source}},
                {"files": {"source": (None, source)}},
                {"files": {"file": (None, source)}},
            ):
                assert post(stack, "fetched", **request).status_code in (400, 403)
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
    reply = stack.http.get("/api/v1/models/fetched", headers=stack.manage_headers)
    assert reply.status_code == 404


def test_a_name_that_climbs_out_is_refused(stack, tmp_path):
    scale_onnx(tmp_path)
    files = {"file": ("model.onnx", (tmp_path / "model.onnx").read_bytes())}
    assert post(stack, "%2E%2E%2Fx", files=files).status_code == 404
    assert post(stack, "%2E%2E", files=files).status_code == 400
    result = stack.cli("register", "../x", tmp_path / "model.onnx", check=False)
    assert "'../x' is not a valid model name" in result.stderr
    assert not list(stack.folder.rglob("x"))
