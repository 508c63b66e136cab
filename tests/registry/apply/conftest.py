import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from batchline.cli import main
from registry.models import ModelVersion
from registry.versions import publish
from tests.support.models import scale_onnx


@pytest.fixture
def run(worker, monkeypatch):
    """`run(*arguments)` runs a command, which must exit with `status`."""

    def work(_seconds):
        for row in ModelVersion.objects.filter(status="pending"):
            if row.inspection.graph:
                publish.mark_ready(row, row.config, row.inspection)
        worker.work()

    monkeypatch.setattr("registry.apply.version_changes.time", SimpleNamespace(sleep=work))

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def repo(tmp_path):
    """A folder with the models x2.onnx, x3.onnx and x4.onnx, and the pipeline p.yaml."""
    folder = tmp_path / "repo"
    for factor in (2, 3, 4):
        scale_onnx(folder, factor, [2], f"x{factor}.onnx")
    (folder / "p.yaml").write_text("spec: {steps: [{name: s, model: m}], output: {steps: [s]}}")
    return folder


@pytest.fixture
def apply(run, repo):
    """`apply(*flags, **models)` applies those models, or else the last ones again."""

    def apply(*flags, status=0, **models):
        if models:
            (repo / "batchline.yaml").write_text(json.dumps({"models": models}))
        return run("apply", repo / "batchline.yaml", *flags, status=status)

    return apply
