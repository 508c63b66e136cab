"""Metrics, params and tags at registration and later, and registrations that make no version."""

import json

import pytest

from registry.models import Artifact, ModelVersion, VersionCounter
from registry.versions import publish
from tests.registry.frontends import Refused, uploaded
from tests.registry.sources.test_hub import hub  # noqa: F401


def shown(api, number=1):
    version = api("GET", f"models/m/versions/{number}").json()
    return version["metrics"], version["params"], version["tags"]


def test_the_cli_sets_metadata_at_registration_and_later(cli, api, onnx_file):
    given = "--metric=auc=0.91", "--metric=n=7", "--param=depth=6", "--param=loss=log", "--tag=a=b"
    cli("register", "m", onnx_file, *given)
    assert shown(api) == ({"auc": 0.91, "n": 7}, {"depth": 6, "loss": "log"}, {"a": "b"})
    later = "--metric=f1=1e-3", "--remove-metric=n", "--remove-param=loss", "--param=cap=null"
    assert cli("version", "edit", "m", 1, *later) == "m@1\n"
    assert shown(api) == ({"auc": 0.91, "f1": 0.001}, {"cap": None, "depth": 6}, {"a": "b"})
    assert cli("version", "edit", "m", 1, "--new") == "m@2\n"
    assert shown(api, 2) == ({}, {"cap": None, "depth": 6}, {})


def test_the_api_sets_metadata_at_registration_and_later(api, onnx_file):
    form = {"metrics": '{"auc": 0.9, "n": 1}', "params": '{"a": null, "b": 1}', "description": "x"}
    assert api.upload("m", file=uploaded(onnx_file), **form).json()["description"] == "x"
    changes = {"metrics": {"n": None}, "params": {"c": [1]}, "remove_params": ["b"]}
    assert api("PATCH", "models/m/versions/1", changes).status_code == 200
    assert shown(api) == ({"auc": 0.9}, {"a": None, "c": [1]}, {})
    assert api("GET", "models/m/versions").json()["results"][0]["metrics"] == {"auc": 0.9}


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("metrics", '{"auc": NaN}'),
        ("metrics", '{"auc": "high"}'),
        ("metrics", '{"": 1}'),
        ("params", "[1]"),
        ("params", json.dumps({str(n): 1 for n in range(5001)})),
        ("tags", '{"a b": "c"}'),
        ("number", "0"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_metadata_is_refused_and_stores_nothing(api, onnx_file, field, text):
    reply = api.upload("m", file=uploaded(onnx_file), **{field: text})
    assert (reply.status_code, reply.json()["error"]["message"][: len(field)]) == (400, field)
    assert not Artifact.objects.exists()


def test_a_nan_is_refused_before_anything_is_stored(cli, onnx_file):
    with pytest.raises(Refused, match=r"metrics\.auc: expected a finite number"):
        cli("register", "m", onnx_file, "--metric", "auc=nan")
    assert not Artifact.objects.exists()


def test_the_same_files_and_config_make_no_new_version(cli, api, onnx_file, store, tmp_path):
    def register(config, *options):
        (tmp_path / "config.yaml").write_text(config)
        options += "--config", tmp_path / "config.yaml"
        return cli("register", "m", onnx_file, "--if-changed", *options).strip()

    assert register("batching: {max_items: 8}", "--metric=a=1", "--metric=b=1") == "m@1"
    assert register("batching: {max_items: 9}") == "m@2"
    api("PATCH", "models/m/versions/1", {"config": {"batching": {"max_items": 3}}})
    again = "--metric=b=2", "--tag=run=2", "--alias=staging"
    assert register('{"batching": {"max_items": 8}}', *again) == "m@1"
    assert shown(api) == ({"a": 1, "b": 2}, {}, {"run": "2"})
    first = api("GET", "models/m/versions/1").json()
    assert (first["aliases"], first["config"]["batching"]["max_items"]) == (["live", "staging"], 3)
    assert len(list(store.glob("*/model.onnx"))) == Artifact.objects.count() == 2
    onnx_file.write_bytes(onnx_file.read_bytes() + b"\0")
    assert register("batching: {max_items: 8}") == "m@3"


def test_a_pending_version_is_returned_and_a_failed_one_is_tried_again(api, onnx_file):
    def register(**fields):
        reply = api.upload("m", file=uploaded(onnx_file), if_changed=True, **fields)
        return reply.status_code, *map(reply.json().get, ("version", "status", "unchanged"))

    assert register(metrics='{"a": 1}') == (202, 1, "pending", False)
    assert register() == (200, 1, "pending", True)
    publish.mark_failed(ModelVersion.objects.get(), "the package index is away")
    assert register() == (202, 1, "pending", False)
    assert shown(api)[0] == {"a": 1}


def test_trust_is_a_change_since_it_decides_which_packages_are_installed(cli, onnx_file, settings):
    settings.BATCHLINE_ALLOW_CODE = True
    runs = [(), ("--trust-code",), ("--trust-code",)]
    refs = [cli("register", "m", onnx_file, "--if-changed", *trust).strip() for trust in runs]
    assert refs == ["m@1", "m@2", "m@2"]


def test_a_url_makes_one_version(cli):
    urls = [f"http://127.0.0.1:1/v2/models/{name}" for name in "aab"]
    assert [cli("register", "m", url, "--if-changed") for url in urls] == ["m@1\n"] * 2 + ["m@2\n"]


def test_a_second_run_finds_the_move_that_awaits_approval(cli, ready, onnx_file):
    ready(pool="default", batching={"max_items": 2})
    cli("alias", "protect", "m", "live")
    for _ in range(2):
        with pytest.raises(Refused, match="awaits a second person"):
            cli("register", "m", onnx_file, "--if-changed", "--alias", "live")
    assert len(json.loads(cli("alias", "history", "m", "--status", "awaiting", "--json"))) == 1


def test_a_chosen_number_is_given_unless_a_version_has_had_it():
    wanted = [None, 5, 3, 3, None, 1, 2, 4, 4, 10]
    assert [VersionCounter.take("m", n) for n in wanted] == [1, 5, 3, 6, 7, 8, 2, 4, 9, 10]
    assert VersionCounter.objects.get().skipped == []


def test_a_repository_makes_a_new_version_only_if_its_files_change(hub, api, settings):  # noqa: F811
    def register():
        return api("POST", "models/m/versions", {"source": "hf:org/repo", "if_changed": True})

    settings.BATCHLINE_ALLOWED_URLS = [f"{hub.url}/org"]
    assert [register().status_code for _ in range(2)] == [202, 200]
    hub.contents["model.onnx"] = b"retrained"
    assert register().json()["version"] == 2
