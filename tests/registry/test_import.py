"""How an import treats what batchline has. tests/client/mlflow_import has the real server."""

from contextlib import nullcontext
from types import SimpleNamespace as Entity

import pytest

from batchline.client.mlflow_import import importer
from batchline.core.errors import NotFound
from registry.local import LocalRegistry


@pytest.fixture
def theirs(monkeypatch, onnx_file, worker):
    """MLflow's model `m`, with three versions. Those in `lost` have no files."""
    model = Entity(name="m", creation_timestamp=1, description="", tags={}, aliases={}, lost=set())
    same = {"name": "m", "status": "READY", "run_id": "", "description": "", "tags": {}}
    versions = [
        Entity(version=n, creation_timestamp=1, current_stage="None", **same) for n in "123"
    ]

    def download(version, folder):
        if version.version in model.lost:
            raise NotFound("no such artifact")
        return onnx_file.parent

    server = Entity(
        url="http://mlflow",
        model_names=lambda: ["m"],
        model=lambda _: model,
        versions=lambda _: versions,
        metrics_and_params=lambda _: ({}, {}),
        download=download,
    )
    monkeypatch.setattr(importer, "connect", lambda _: nullcontext(server))
    return model


@pytest.fixture
def registry():
    return LocalRegistry()


@pytest.fixture
def run(registry):
    def run(**options):
        """Return the model's aliases, and what was kept or failed."""
        events = importer.import_mlflow(registry, "http://mlflow", **options)
        undone = [event["subject"] for event in events if event["outcome"] in ("kept", "failed")]
        return registry.model("m")["aliases"], undone

    return run


def test_there_is_no_live_until_the_champion_has_come_over(theirs, run):
    theirs.aliases, theirs.lost = {"champion": "2"}, {"2"}
    assert run() == ({}, ["m, MLflow's version 2", "m@champion", "m@live"])
    theirs.lost = set()
    assert run() == ({"champion": 2, "live": 2}, [])


def test_without_a_champion_only_the_first_import_chooses_live(theirs, run):
    theirs.lost = {"3"}
    assert run()[0] == {"live": 2}
    theirs.lost = set()
    assert run(overwrite=True) == ({"live": 2}, [])


def test_versions_that_waited_for_a_worker_get_their_aliases_in_the_next_run(theirs, run, worker):
    assert run(timeout=0) == ({}, ["m@1", "m@2", "m@3"])
    worker.work()
    assert run() == ({"live": 3}, [])


def test_a_model_of_the_same_name_keeps_its_version_and_its_live(theirs, run, ready, registry):
    ready("m")
    theirs.aliases = {"champion": "1"}
    assert run() == ({"champion": 2, "live": 1}, ["m@live"])
    numbers = {v["version"]: v["tags"].get("mlflow.version") for v in registry.versions("m")}
    assert numbers == {1: None, 2: "1", 3: "2", 4: "3"}


def test_a_canary_and_a_protected_alias_are_respected(theirs, run, registry):
    theirs.aliases = {"champion": "1"}
    run()
    registry.set_challenger("m", "live", "canary", version=3)
    registry.protect("m", "champion")
    theirs.aliases = {"champion": "2"}
    for _ in range(2):
        assert run() == ({"champion": 1, "live": 1}, ["m@champion", "m@live"])
    assert len(registry.moves("m", status="awaiting")) == 1
    assert run(overwrite=True) == ({"champion": 1, "live": 2}, ["m@champion"])
