"""Tests the management API's routes through their URLs."""

import io
import re
import zipfile
from pathlib import Path

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from batchline.core.config.version_config import parse_config
from registry.models import Artifact, ModelVersion
from registry.releases import aliases
from registry.versions import publish
from tests.registry.frontends import ROUTES, uploaded
from tests.support.models import config, python_model


def message(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def edit(api, number=1, trust_code=False, **changes):
    return api(
        "PATCH", f"models/m/versions/{number}", {"config": changes, "trust_code": trust_code}
    )


def test_an_upload_is_pending_and_then_publishes_both_signatures(api, onnx_file, worker):
    reply = api.upload("m", file=uploaded(onnx_file), config="pool: gpu")
    assert reply.status_code == 202
    assert reply.json().items() >= {"version": 1, "status": "pending", "error": None}.items()
    worker.work()
    version = api.client.get(reply["Location"]).json()
    assert (version["status"], version["aliases"], version["pool"]) == ("ready", ["live"], "gpu")
    assert version["signature"] == version["model_signature"] == config("FP32", [2])["signature"]


def test_paths_put_files_in_folders(api, onnx_file):
    files = [uploaded(onnx_file), SimpleUploadedFile("x", b"")]
    reply = api.upload("m", file=files, path=["onnx/model.onnx", "vocab.txt"])
    paths = [file["path"] for file in reply.json()["artifact"]["files"]]
    assert paths == ["onnx/model.onnx", "vocab.txt"]


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(
    "paths",
    [
        ["a.onnx", "../b"],
        ["a.onnx", "/b"],
        ["a.onnx", "..\\b"],
        ["a.onnx", "b\0"],
        ["a.onnx", "b" * 300],
        ["a.onnx", "a.onnx"],
        ["a.onnx", "a.onnx/b"],
        ["a/a.onnx", "a"],
        ["a.onnx"],
    ],
)
def test_bad_paths_are_refused(api, onnx_file, settings, paths, in_memory):
    settings.FILE_UPLOAD_MAX_MEMORY_SIZE = 10**6 if in_memory else 0
    reply = api.upload("m", file=[uploaded(onnx_file), uploaded(onnx_file)], path=paths)
    assert message(reply, 400).startswith(("path: ", "file: "))
    assert not list((settings.BATCHLINE_HOME.path / "scratch").glob("*"))


def test_an_upload_over_the_limit_is_refused(api, onnx_file, settings):
    settings.BATCHLINE_MAX_UPLOAD_BYTES = 10
    assert "MAX_UPLOAD_BYTES" in message(api.upload("m", file=uploaded(onnx_file)), 413)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"nam": 1}', b'{"name": "\\ud800"}']
)
@pytest.mark.parametrize("kind", ["application/json", "multipart/form-data; boundary=b"])
def test_a_bad_body_is_a_400_on_every_route(api, ready, body, kind):
    ready()
    for method, path in [
        ("POST", "models"),
        ("PATCH", "models/m"),
        ("POST", "models/m/versions"),
        ("PATCH", "models/m/versions/1"),
        ("PUT", "models/m/aliases/live"),
        ("POST", "keys"),
        ("PATCH", "keys/manager"),
    ]:
        assert message(api.client.generic(method, f"/api/v1/{path}", body, kind), 400)


@pytest.mark.parametrize(
    "path", ["nothing", "models/%00", "models/m/versions/2", "models/m/aliases/%00", "keys/%00"]
)
def test_what_is_not_there_is_a_404_in_json(api, ready, path):
    ready()
    assert message(api("GET", path), 404)


def test_models_are_made_described_and_listed_in_pages(api):
    for name in "cab":
        assert api("POST", "models", {"name": name}).status_code == 201
    assert message(api("POST", "models", {"name": "a"}), 409)
    api("PATCH", "models/c", {"description": "the third"})
    first = api("GET", "models?limit=2").json()
    second = api.client.get(first["next"]).json()
    assert (first["count"], [model["name"] for model in first["results"]]) == (3, ["a", "b"])
    assert (second["next"], second["results"][0]["description"]) == (None, "the third")


def test_history_says_who_moved_what(api, ready):
    ready(), ready()
    api.set_alias("m", "staging", 1)
    api.set_alias("m", "staging", 2)
    api.roll_back("m", "staging")
    assert api("GET", "models/m/aliases/staging").json()["version"] == 1
    assert api("DELETE", "models/m/aliases/staging").status_code == 204
    moves = api("GET", "models/m/moves?alias=staging").json()["results"]
    steps = [(move["previous_version"], move["version"], move["rollback"]) for move in moves]
    assert steps == [(1, None, False), (2, 1, True), (1, 2, False), (None, 1, False)]
    assert {move["requested_by"] for move in moves} == {"key:manager"}
    assert api("GET", "models/m").json()["aliases"] == {"live": 1}


def test_batching_and_examples_change_in_place(api, ready):
    ready(batching={"max_items": 8, "timeout_ms": 5, "max_delay_ms": 2})
    examples = [{"inputs": {"x": [1, 2]}, "outputs": {"y": [2, 4]}}]
    reply = edit(api, batching={"max_items": 4, "timeout_ms": None}, examples=examples)
    assert (reply.status_code, reply.json()["config"]["examples"]) == (200, examples)
    batching = ModelVersion.objects.get().config.batching
    assert (batching.max_items, batching.timeout_ms, batching.max_delay_ms) == (4, None, 2)


def test_sending_back_the_whole_config_changes_nothing(api, ready):
    ready()
    before = api("GET", "models/m/versions/1").json()
    assert edit(api, **before["config"]).json() == before


@pytest.mark.parametrize(
    ("changes", "place"),
    [
        ({"batching": {"max_items": 0}}, "batching.max_items: "),
        ({"pool": "No"}, "pool: "),
        ({"examples": [{"inputs": {"x": [1]}}]}, "examples[0].inputs.x: "),
        ({"examples": [{"inputs": {"x": [1, 2]}, "outputs": {"z": 1}}]}, "examples[0].outputs.z: "),
        ({"translator": "nothing"}, "translator: "),
        ({"nothing": 1}, "unknown key"),
    ],
)
def test_a_bad_edit_names_its_place(api, ready, changes, place):
    before = ready().config
    assert message(edit(api, **changes), 400).startswith(place)
    assert ModelVersion.objects.get().config == before


def test_a_version_with_an_alias_is_not_sent_to_an_empty_pool(api, ready, redis_client):
    ready(), ready()
    assert "batchline worker --pool gpu" in message(edit(api, 1, pool="gpu"), 409)
    assert edit(api, 2, pool="gpu").json()["pool"] == "gpu"


def test_editing_what_is_frozen_makes_a_new_version_on_the_same_files(api, ready):
    first = ready()
    reply = edit(api, **config("FP32", [3]), batching={"max_items": 2})
    assert (reply.status_code, reply.json()["version"]) == (202, 2)
    assert ModelVersion.objects.get(number=1).config == first.config
    second = ModelVersion.objects.get(number=2)
    assert (second.status, second.artifact) == ("pending", first.artifact)
    publish.mark_failed(second, "the signature disagrees")
    assert Artifact.objects.get() == first.artifact
    assert "has no files" in message(edit(api, 2, pool="other"), 409)


def test_code_must_be_trusted_again_for_a_new_version(api, tmp_path, worker, settings):
    python_model(tmp_path / "code")
    publish.create_version("m", tmp_path / "code", parse_config(config()), trust_code=True)
    worker.work()
    assert edit(api, batching={"max_items": 2}).status_code == 200
    assert "runs code" in message(edit(api, batchifier="none"), 403)
    assert "ALLOW_CODE" in message(edit(api, batchifier="none", trust_code=True), 403)
    settings.BATCHLINE_ALLOW_CODE = True
    assert edit(api, batchifier="none", trust_code=True).json()["trusted"]


def test_a_version_in_use_cannot_be_deleted(api, ready):
    ready(), ready()
    aliases.request_move("m", "staging", 2)
    assert "the alias live" in message(api("DELETE", "models/m/versions/1"), 409)
    assert "a move of staging" in message(api("DELETE", "models/m/versions/2"), 409)
    assert "a move of staging" in message(api("DELETE", "models/m"), 409)


def test_files_go_with_the_last_version_that_has_them(api, ready, store):
    ready(), ready()
    edit(api, 2, batchifier="none")
    left = []
    for path in ("models/m/versions/2", "models/m/versions/3", "models/m"):
        assert api("DELETE", path).status_code == 204
        left.append(len(list(store.glob("*/"))))
    assert left == [2, 1, 0]


def test_a_key_is_shown_once_and_its_limits_can_change(api):
    assert "key" in api("POST", "keys", {"name": "team/a b", "rate": 2, "models": ["m"]}).json()
    key = api("PATCH", "keys/team%2Fa%20b", {"rate": None}).json()
    assert (key["rate"], key["models"], "key" in key) == (None, ["m"], False)
    api.revoke_key("team%2Fa%20b")
    for query, names in (("", ["manager"]), ("?revoked=true", ["team/a b"])):
        assert [key["name"] for key in api("GET", f"keys{query}").json()["results"]] == names


def test_the_reference_lists_only_real_routes():
    page = (Path(__file__).parents[3] / "docs/reference/management-api.md").read_text()
    routes = {(method, path) for method, path, _ in ROUTES}
    assert set() < set(re.findall(r"^\| `([A-Z]+) /(\S+)`", page, re.M)) <= routes


def test_an_archive_is_unpacked(api, onnx_file):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.write(onnx_file, "export/model.onnx")
    reply = api.upload("m", file=SimpleUploadedFile("export.zip", buffer.getvalue()))
    assert [file["path"] for file in reply.json()["artifact"]["files"]] == ["model.onnx"]


def test_a_hub_source_needs_an_allowed_url(api):
    reply = api("POST", "models/m/versions", {"source": "hf:org/repo"})
    assert "BATCHLINE_ALLOWED_URLS" in message(reply, 403)
