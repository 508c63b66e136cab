"""Tests that what `batchline export` writes gives the same models where the numbers differ."""

import pytest

from batchline.core.config.version_config import read_yaml
from batchline.core.names import parse_ref
from registry.apply.yaml_writer import write_yaml
from registry.local import LocalRegistry
from registry.models import Alias, RegisteredModel
from registry.versions.resolve import find_version
from registry.versions.samples import sample_of
from tests.registry.apply.test_apply import HOLDOUT, NOTHING, at, numbers, one
from tests.registry.releases.test_pins import steps


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def written(out):
    return read_yaml((out / "batchline.yaml").read_bytes(), "export")["models"]


def start_afresh(run, *names):
    """Delete the models. Their numbers are not used again."""
    Alias.objects.update(protected=False)
    for name in names:
        run("model", "delete", name, "--yes")
    assert not RegisteredModel.objects.exists()


def file_of(ref):
    return find_version(parse_ref(ref)).artifact.paths[0]


def test_a_pipeline_calls_the_same_files_where_the_numbers_differ(apply, run, repo, out):
    manifest = "spec: {steps: [{name: m@2}, {name: b, model: m}], output: {steps: [b]}}"
    (repo / "p.yaml").write_text(manifest)
    versions = {"a": "x2.onnx", "b": "x3.onnx", "c": "x4.onnx"}
    apply(m={"versions": versions, "aliases": {"live": "a", "next": "c"}})
    apply(p=one("p.yaml"))
    run("export", "-o", out, "p")
    assert written(out)["m"]["aliases"] == {"live": "v1"}
    assert run("apply", out).stdout == NOTHING
    start_afresh(run, "p", "m")
    run("apply", out)
    assert steps("p") == {"m@2": "m@5", "b": "m@4"}
    assert (file_of("m@5"), file_of("m@4")) == ("x3.onnx", "x2.onnx")
    assert run("apply", out).stdout == NOTHING


def test_a_pinned_pipeline_is_copied_with_the_steps_that_it_runs(apply, run, out):
    apply(m=one(), p=one("p.yaml", {"protected": True, "pins_steps": True}))
    apply(m=one("x3.onnx"))
    run("export", "-o", out)
    assert run("apply", out).stdout == NOTHING
    start_afresh(run, "p", "m")
    run("apply", out)
    assert (file_of(steps("p")["s"]), at().artifact.paths) == ("x2.onnx", ["x3.onnx"])
    assert Alias.objects.get(model__name="p").pins_steps
    assert run("apply", out).stdout == NOTHING


def test_names_choose_the_versions(apply, run, out):
    versions = {"a": "x2.onnx", "b": "x3.onnx", "c": "x4.onnx"}
    apply(m={"versions": versions, "aliases": {"live": "a", "next": "b"}}, other=one())
    for arguments, labels in (
        (["m"], ["v1", "v2"]),
        (["m@next"], ["v2"]),
        (["m@3"], ["v3"]),
        (["m", "--all-versions"], ["v1", "v2", "v3"]),
    ):
        run("export", "-o", out, "--overwrite", *arguments)
        assert {name: [*model["versions"]] for name, model in written(out).items()} == {"m": labels}
    Alias.objects.all().delete()
    assert "no version without --all-versions" in run("export", "-o", out, "--overwrite").stderr
    assert "has no alias 'no'" in run("export", "-o", out, "m@no", status=1).stderr


def test_a_file_that_differs_is_kept_and_a_changed_model_is_refused(apply, run, repo, out):
    apply(m=one())
    mine = (repo / "batchline.yaml").read_bytes()
    assert "--overwrite" in run("export", "-o", repo, status=1).stderr
    assert (repo / "batchline.yaml").read_bytes() == mine
    run("export", "-o", out)
    run("export", "-o", out)
    [file] = out.rglob("*.onnx")
    file.write_bytes((repo / "x3.onnx").read_bytes())
    assert "models.m.versions.v1.digest: expected" in run("apply", out, status=1).stderr
    assert numbers() == [1]


def test_a_requirement_is_never_dropped_for_want_of_its_data(apply, run, repo, out):
    (repo / "holdout.csv").write_text("x,y\n1,2\n")
    required = {"requirements": [{"dataset": "holdout", "metric": "mae", "max": 1}]}
    apply(m={"aliases": {"next": required}, "datasets": HOLDOUT})
    assert "copy holdout.csv to m/datasets/holdout.csv" in run("export", "-o", out).stderr
    assert run("apply", out).stdout == NOTHING
    start_afresh(run, "m")
    assert "lacks the data set" in run("apply", out, status=1).stderr
    file = out / "m/datasets/holdout.csv"
    file.write_text("x,y\n1,3\n")
    assert "holdout.digest: expected" in run("apply", out, status=1).stderr
    file.write_text("x,y\n1,2\n")
    assert "+ m@next: require mae on holdout at most 1" in run("apply", out).stdout


def test_training_rows_leave_only_when_asked(apply, run, repo, out):
    (repo / "train.csv").write_text("a,b\n1.5,271828\n2.5,3\n")
    apply(m=one(example="train.csv"))
    assert "--with-samples" in run("export", "-o", out).stderr
    assert not any(b"271828" in file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert run("apply", out).stdout == NOTHING
    run("export", "-o", out, "--with-samples", "--overwrite")
    start_afresh(run, "m")
    run("apply", out)
    assert {row.cells["b"] for row in sample_of(at()).rows} == {271828, 3}
    assert run("apply", out).stdout == NOTHING


def test_a_remote_model_is_copied_with_its_address(apply, run, out):
    url = "http://models.example.com/v2/models/m"
    apply(m=one(url))
    assert apply().stdout == NOTHING
    run("export", "-o", out)
    start_afresh(run, "m")
    run("apply", out)
    assert (at().config.runtime_options["url"], run("apply", out).stdout) == (url, NOTHING)


def test_credentials_stay_out_and_a_large_config_gets_a_file(apply, run, out):
    config = {
        "environment": {"requirements": ["tool @ https://ann:secret@example.com/tool.whl"]},
        "examples": [{"inputs": {"x": [number, 1]}} for number in range(256)],
    }
    apply("--trust-code", m=one(config=config, trust_code=True))
    assert "credentials" in run("export", "-o", out).stderr
    file = out / written(out)["m"]["versions"]["v1"]["config"]
    assert "https://****@example.com" in file.read_text()
    assert read_yaml(file.read_bytes(), "config")["examples"] == config["examples"]
    assert run("apply", out).stdout == NOTHING
    start_afresh(run, "m")
    refused = run("apply", out, "--trust-code", "--dry-run", status=1).stderr
    assert "requirements[0]: the export left its credentials out" in refused


def test_a_servers_reply_cannot_choose_the_folder(apply, run, out, monkeypatch):
    apply(m=one())
    version = LocalRegistry().version("m", 1) | {"digest": "sha256:/../../x"}
    monkeypatch.setattr(LocalRegistry, "version", lambda *_: version)
    assert "gives the folder" in run("export", "-o", out, status=1).stderr
    assert not out.exists()


def test_texts_and_numbers_come_back_from_yaml_as_they_were():
    texts = ["1e3", "1_0", "010", "-.5", "no", "null", "", "<<", "=", "2024-01-02", "é\x85\r\n\0 "]
    data = {"texts": texts, "keys": dict.fromkeys(texts, 1), "rest": [1e-7, 1e22, -3, 2.0, None]}
    assert repr(read_yaml(write_yaml(data), "text")) == repr(data)
