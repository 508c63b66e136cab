"""A version's `environment` and lock, through the CLI, the management API and the admin."""

import json

import pytest
from click.testing import CliRunner

from batchline.cli import main
from batchline.core.config.environment import Lock
from batchline.core.config.options import to_data
from registry.models import ModelVersion
from registry.versions.publish import record_lock
from tests.registry.admin.test_admin import edit
from tests.registry.frontends import Refused


def config_file(folder, **environment):
    (folder / "config.json").write_text(json.dumps({"environment": environment}))
    return folder / "config.json"


def test_only_exact_known_frameworks_are_registered_without_trust(
    frontend, onnx_file, tmp_path, settings
):
    settings.BATCHLINE_ALLOW_CODE = True
    known = {"python": "3.12", "requirements": ["onnxruntime==1.22.0"]}
    frontend.register("m", [onnx_file], config_file(tmp_path, **known))
    assert to_data(ModelVersion.objects.get().config.environment) == known
    other = config_file(tmp_path, requirements=["six==1.16.0"])
    with pytest.raises(Refused, match=r"six==1\.16\.0 counts as code"):
        frontend.register("m", [onnx_file], other)
    frontend.register("m", [onnx_file], other, trust_code=True)
    assert ModelVersion.objects.count() == 2


def test_the_admins_form_makes_a_new_version_with_the_environment(admin, ready):
    version = ready()
    fields = {
        "environment-python": "3.10",
        "environment-requirements": "numpy==1.26.4\r\nonnx==1.17.0",
    }
    edited = edit(admin, version, fields)
    assert (edited.number, to_data(edited.config.environment)) == (
        2,
        {"python": "3.10", "requirements": ["numpy==1.26.4", "onnx==1.17.0"]},
    )
    admin.worker.work()
    assert edit(admin, edited, {}) == edited
    with pytest.raises(Refused, match="counts as code"):
        edit(admin, edited, {"environment-requirements": "six"})
    with pytest.raises(Refused, match="expected a requirement"):
        edit(admin, edited, {"environment-requirements": "--no-index"})
    assert edit(admin, edited, dict.fromkeys(fields, "")).config.environment is None


def test_the_first_lock_is_kept_and_shown(admin, api, ready):
    version = ready()
    assert api("GET", "models/m/versions/1").json()["lock"] is None
    record_lock(version.uid, Lock("3.12", ("numpy==1.26.4", "ours @ https://me:hush@x.example/o")))
    record_lock(version.uid, Lock("3.13", ("numpy==2.1.0",)))
    shown = api("GET", "models/m/versions/1").json()["lock"]
    packages = ["numpy==1.26.4", "ours @ https://****@x.example/o"]
    assert shown == {"python": "3.12", "packages": packages}
    page = admin.client.get(f"/admin/registry/modelversion/{version.pk}/change/")
    assert "numpy==1.26.4" in page.text
    assert "hush" not in page.text


def test_building_ahead_goes_on_past_a_version_that_fails(ready, settings, tmp_path):
    settings.BATCHLINE_ENVIRONMENTS = tmp_path / "environments"
    settings.BATCHLINE_PACKAGE_INDEX = str(tmp_path)
    ready(environment={"requirements": ["onnxruntime==1.17.0"]})
    ready()
    result = CliRunner().invoke(main, "environment build")
    assert (result.exit_code, result.stdout) == (1, "m@2 needs no environment\n")
    assert "m@1: it needs onnxruntime==1.17.0" in result.stderr
