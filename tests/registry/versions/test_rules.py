"""One set of rules, through the CLI, the management API and the admin."""

import hashlib
from datetime import timedelta

import pytest
from django.utils import timezone

from batchline.core.errors import Unauthenticated
from registry.artifacts import version_files
from registry.auth.keys import find_caller
from registry.models import Alias, AliasMove, ApiKey, ModelVersion, RegisteredModel
from registry.releases import aliases
from registry.versions import edits, publish
from tests.registry.frontends import Refused
from tests.support.models import python_model, write_files


def live(alias="live"):
    return Alias.objects.get(name=alias).version.number


def test_several_files_and_a_config_become_the_next_version(
    frontend, ready, onnx_file, tmp_path, worker
):
    ready()
    write_files(tmp_path, {"labels.txt": "cat\ndog", "c.yaml": "batching: {max_items: 7}"})
    frontend.register("m", [onnx_file, tmp_path / "labels.txt"], tmp_path / "c.yaml")
    worker.work()
    version = ModelVersion.objects.get(number=2)
    assert version.config.batching.max_items == 7
    assert (version.config.runtime, version.trusted) == ("onnx", False)
    assert version.artifact.files[0] == {
        "path": "labels.txt",
        "size": 7,
        "sha256": hashlib.sha256(b"cat\ndog").hexdigest(),
    }
    stored = version_files.local_folder(version.artifact) / "model.onnx"
    assert stored.read_bytes() == onnx_file.read_bytes()
    assert live() == 1


@pytest.mark.parametrize(
    ("name", "files", "config", "reason"),
    [
        ("Iris", ["a.onnx"], "", "a lower-case letter"),
        ("m", ["a.onnx", "b.onnx"], "", "a.onnx, b.onnx"),
        ("m", ["notes.txt"], "", "notes.txt"),
        ("m", ["a.onnx"], "batching: {max_itemz: 1}", "unknown key `max_itemz`"),
        ("m", ["a.onnx"], "a: [1", "not valid YAML"),
        ("m", ["a.onnx"], "translator: {name: image, options: {size: 3}}", "unknown key `size`"),
        ("m", ["model.py"], "", "--trust-code"),
    ],
)
def test_a_refused_source_leaves_nothing(frontend, tmp_path, store, name, files, config, reason):
    write_files(tmp_path, dict.fromkeys(files, "x") | {"c.yaml": config})
    with pytest.raises(Refused, match=reason):
        frontend.register(name, [tmp_path / file for file in files], tmp_path / "c.yaml")
    assert not RegisteredModel.objects.exists()
    assert not list(store.glob("*/"))


def test_trusted_code_is_recorded_in_the_row(frontend, tmp_path, settings):
    settings.BATCHLINE_ALLOW_CODE = True
    python_model(tmp_path / "code")
    frontend.register("m", [tmp_path / "code/model.py"], trust_code=True)
    assert ModelVersion.objects.get().trusted


@pytest.mark.parametrize("name", ["api", "admin"])
def test_code_over_http_needs_the_servers_consent(request, name, tmp_path):
    python_model(tmp_path / "code")
    with pytest.raises(Refused, match="BATCHLINE_ALLOW_CODE=1"):
        request.getfixturevalue(name).register("m", [tmp_path / "code/model.py"], trust_code=True)
    assert not ModelVersion.objects.exists()


def test_numbers_are_never_reused(frontend, ready, onnx_file):
    edits.delete_model(ready().model)
    frontend.register("m", [onnx_file])
    assert ModelVersion.objects.get().number == 2


def test_each_rollback_goes_one_move_further_back(frontend, ready):
    ready(), ready(), ready()
    frontend.set_alias("m", "live", 3)
    frontend.set_alias("m", "live", 2)
    seen = [live()]
    for _ in range(2):
        frontend.roll_back("m", "live")
        seen.append(live())
    assert seen == [2, 3, 1]
    with pytest.raises(Refused, match="no earlier version"):
        frontend.roll_back("m", "live")


def test_a_failed_gate_leaves_the_alias_and_says_why(frontend, ready, worker):
    ready(), ready()
    worker.gate_error = "it does not load"
    with pytest.raises(Refused, match=r"not moved to version 2.*it does not load"):
        frontend.set_alias("m", "live", 2)
    assert live() == 1


def test_an_alias_moves_only_to_a_ready_version(frontend, ready, onnx_file):
    first = ready()
    publish.mark_failed(publish.create_version("m", onnx_file.parent, first.config), "bad weights")
    with pytest.raises(Refused, match="m@2 is failed, not ready: bad weights"):
        frontend.set_alias("m", "live", 2)
    with pytest.raises(Refused, match="m has no version 9"):
        frontend.set_alias("m", "live", 9)
    with pytest.raises(Refused, match="not a valid alias name"):
        frontend.set_alias("m", "7", 1)


def test_two_moves_of_one_alias_cannot_both_run(frontend, ready):
    ready(), ready()
    aliases.request_move("m", "live", 2)
    with pytest.raises(Refused, match="being moved already"):
        frontend.set_alias("m", "live", 2)


def test_rolling_back_to_a_deleted_version_says_so(frontend, ready):
    first, _ = ready(), ready()
    frontend.set_alias("m", "live", 2)
    edits.delete_version(first)
    with pytest.raises(Refused, match="version 1 before, which is deleted"):
        frontend.roll_back("m", "live")


def test_a_move_that_no_worker_takes_cannot_go_live_later(ready):
    ready(), ready()
    move = aliases.request_move("m", "live", 2)
    AliasMove.objects.update(leased_until=timezone.now() - timedelta(minutes=1))
    aliases.expire_moves()
    aliases.finish_move(move)
    move.refresh_from_db()
    assert (live(), move.status) == (1, "failed")
    assert "batchline worker" in move.error


def test_a_key_works_until_it_is_revoked_and_is_not_stored(frontend):
    token = frontend.create_key("shop", models=["b", "a"], rate=5)
    caller = find_caller(token)
    assert (caller.scope, caller.models, caller.rate) == ("predict", {"a", "b"}, 5)
    assert token.rpartition("_")[2] not in str(list(ApiKey.objects.values()))
    with pytest.raises(Refused, match="a key named 'shop' exists"):
        frontend.create_key("shop")
    frontend.revoke_key("shop")
    with pytest.raises(Unauthenticated):
        find_caller(token)
    assert frontend.create_key("shop") != token


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("k", {"signing": True}, "exactly one model"),
        ("k", {"models": ["../x"]}, "a lower-case letter"),
        ("k", {"rate": 10**20}, "less than or equal"),
        ("..", {}, "at either end"),
        ("k" * 101, {}, "at most 100"),
    ],
)
def test_a_bad_key_is_refused(frontend, name, fields, reason):
    with pytest.raises(Refused, match=reason):
        frontend.create_key(name, **fields)
    assert not ApiKey.objects.filter(name=name).exists()


def test_register_prints_the_version_and_moves_the_alias(cli, onnx_file):
    assert cli("register", "m", onnx_file, "--alias", "live") == "m@1\n"
    assert cli("register", "m", onnx_file, "--alias", "staging") == "m@2\n"
    assert (live(), live("staging")) == (1, 2)


def test_register_says_that_no_worker_runs(cli, onnx_file, redis_client):
    with pytest.raises(Refused, match="m@1 is stored and still pending: no worker of the pool"):
        cli("register", "m", onnx_file, "--timeout", "0")
