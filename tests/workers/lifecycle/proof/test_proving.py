"""What a load records, runs and refuses, with a real registry and real model processes.

The GPU is a stand-in: the models are told its name, and only pretend to round as it would.
"""

import time
from datetime import timedelta

import pytest
from django.db import OperationalError
from django.utils import timezone
from msgspec.structs import replace

from batchline.core.config.version_config import parse_config
from batchline.core.errors import BatchlineError, InvalidConfig
from registry.artifacts.version_files import local_folder
from registry.models import ModelVersion, Proof
from registry.versions import edits, publish
from tests.support import models
from tests.support.gpus import StandInGpus
from workers.environments import installed
from workers.environments.provision import Provider
from workers.lifecycle.instances import may_share_process, start_instance
from workers.lifecycle.preparation import inspect_new, load_checked
from workers.lifecycle.proof import inheritance
from workers.supervision.shared_state import Deadline

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("redis_url")]

EXAMPLES = [{"inputs": {"x": x}} for x in (1, 4)]


@pytest.fixture(autouse=True)
def store(settings, tmp_path):
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": str(tmp_path / "store")}}
    settings.STORAGES = settings.STORAGES | {"default": default}
    settings.BATCHLINE_BUILD = False


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    StandInGpus(tmp_path / "gpus", count=2).install(monkeypatch)


def load(row, device="cpu", version=None):
    """Load a version and close it. Return how many runs each instance that was started had."""
    version = version or ModelVersion.objects.get(pk=row.pk).snapshot()
    folder, runs, deadline = local_folder(row.artifact), [], Deadline()

    def start(environment):
        shared = may_share_process(version, device, first=True)
        instance = start_instance(version, folder, device, environment, shared)
        run, at = instance.run, len(runs)
        runs.append(0)

        def counted(blocks, calls):
            runs[at] += 1
            # Only the watchdog can end a call in the worker's own process.
            assert (deadline.at > time.monotonic()) == shared
            return run(blocks, calls)

        instance.run = counted
        return instance

    instance = load_checked(version, folder, device, start, deadline)
    assert instance.alive
    assert deadline.at == 0
    instance.close()
    return runs


def register(source, config=None, device="cpu"):
    folder, trusted = (source, True) if source.is_dir() else (source.parent, False)
    row = publish.create_version("m", folder, parse_config(config), trust_code=trusted)
    config, inspection = inspect_new(row.snapshot(), local_folder(row.artifact), device, lambda: 1)
    load(row, device, replace(row.snapshot(), config=config, inspection=inspection))
    assert publish.mark_ready(row, config, inspection)
    return row


def python(folder, y, device="cpu", **config):
    """`y` may use `gpu`, which is 0 or 1, and `bonus`, which a file holds."""
    (folder / "bonus").write_text("0")
    predict = f"""
        gpu, bonus = self.gpu, float(open({str(folder / "bonus")!r}).read())
        return {{"y": {y}}}
    """
    source = models.python_model(folder / "source", predict, 'self.gpu = device != "cpu"')
    return register(source, models.config("FP64", examples=EXAMPLES) | config, device)


def edit(row, **changes):
    edits.edit_version(row, changes, trust_code=False, edited_by="test")


def test_a_load_with_the_recorded_packages_runs_nothing_and_asks_once(
    tmp_path, django_assert_num_queries
):
    row = register(models.linear_onnx(tmp_path / "source"))
    version = ModelVersion.objects.get(pk=row.pk).snapshot()
    with django_assert_num_queries(1) as queries:
        assert load(row, version=version) == [0]
    assert '"answers"' not in queries[0]["sql"]


@pytest.mark.parametrize("then", [{"python": "3.10"}, {"packages": {"numpy": "1.26.4"}}])
def test_a_load_with_another_python_or_package_is_compared(tmp_path, then):
    row = register(models.linear_onnx(tmp_path / "source"))
    Proof.objects.update(**then)
    assert load(row) == [1]
    assert Proof.objects.get().last_check.endswith("it gives its recorded answers.")


def test_code_is_asked_again_at_most_once_a_day(tmp_path):
    row = python(tmp_path, "2 * x + bonus")
    assert (load(row), load(row), Proof.objects.get().changing_outputs) == ([1], [0], [])
    (tmp_path / "bonus").write_text("1")
    Proof.objects.update(repeated_at=timezone.now() - timedelta(hours=25))
    assert (load(row), Proof.objects.get().changing_outputs) == ([1], ["y"])


@pytest.mark.usefixtures("gpu")
class TestOnAnotherDevice:
    def test_rounding_is_allowed(self, tmp_path):
        load(python(tmp_path, "x * (1 + 0.001 * gpu)"), "cuda:0")
        expected = "With the device Stand-in 1 in place of cpu, it gives its recorded answers."
        assert Proof.objects.get().last_check == expected

    @pytest.mark.parametrize(("then", "now"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
    def test_other_answers_are_refused(self, tmp_path, then, now):
        row = python(tmp_path, "x * (1 + 0.1 * gpu)", then)
        with pytest.raises(InvalidConfig, match=r"with the device .* 'y' differs"):
            load(row, now)

    def test_the_cpu_judges_a_model_whose_data_has_changed(self, tmp_path):
        row = python(tmp_path, "x + bonus")
        (tmp_path / "bonus").write_text("5")
        load(row, "cuda:0")
        assert Proof.objects.get().last_check.endswith("it gives its recorded answers.")

    def test_a_gpu_of_the_same_model_is_the_same_device(self, tmp_path):
        row = python(tmp_path, "x", "cuda:0")
        load(row, "cuda:1")
        assert (Proof.objects.get().device, Proof.objects.get().last_check) == ("Stand-in 1", "")


def test_edited_examples_are_recorded_unless_they_fail_or_crash(tmp_path):
    row = python(tmp_path, "os._exit(1) if 13 in x else 1 / 0 if 15 in x else x")
    for values, items in (([5, 6, 7], 3), ([15], 3), ([1, 2, 3, 4, 13], 3), ([8], 1)):
        edit(row, examples=[{"inputs": {"x": x}} for x in values])
        load(row)
        assert Proof.objects.get().items == items


def test_a_version_with_no_answers_is_refused_on_other_packages_until_its_owner_accepts(tmp_path):
    row = python(tmp_path, "x if x.min() > 50 else 1 / 0", examples=[])
    Proof.objects.update(packages={"numpy": "1.26.4"})
    edit(row, examples=[{"inputs": {"x": 99}}])
    with pytest.raises(InvalidConfig, match=r"no answers to compare.*BUILD.*varying_outputs"):
        load(row)
    assert (Proof.objects.get().items, Proof.objects.get().packages) == (0, {"numpy": "1.26.4"})
    edit(row, varying_outputs=["y"])
    load(row)


def test_a_version_that_is_too_random_to_compare_asks_for_its_recorded_packages(tmp_path):
    row = python(tmp_path, "x * 0 + time.monotonic()")
    Proof.objects.update(packages={"numpy": "1.26.4"})
    load(row)
    for text in ("no answers to compare", "BATCHLINE_BUILD", "so it is served"):
        assert text in Proof.objects.get().last_check


def test_code_is_compared_again_in_a_build_that_lacks_a_recorded_package(tmp_path, monkeypatch):
    row = python(tmp_path, "x + bonus")
    Proof.objects.update(packages={"private": "1.0"})
    (tmp_path / "bonus").write_text("1")
    monkeypatch.setattr(Provider, "from_releases", lambda *_: None)
    with pytest.raises(InvalidConfig, match=r"no private.*'y' differs.*BATCHLINE_PACKAGE_INDEX"):
        load(row)
    assert Proof.objects.get().last_check.endswith("So it is not served.")


def test_an_edit_may_cure_a_parent_that_loads_in_no_packages(tmp_path, monkeypatch):
    load_code = f"os.path.exists({str(tmp_path / 'broken')!r}) and 1 / 0"
    source = models.python_model(tmp_path / "source", load=load_code)
    row = register(source, models.config("FP64", examples=EXAMPLES))
    Proof.objects.update(packages={"numpy": "1.26.4"})
    (tmp_path / "broken").touch()
    monkeypatch.setattr(Provider, "from_releases", lambda *_: None)
    version, folder = ModelVersion.objects.get().snapshot(), local_folder(row.artifact)
    assert inheritance.inherited_environment(version, folder, "cpu", None) is None


def test_every_instance_of_a_pending_version_runs_in_the_packages_that_it_inherits(
    tmp_path, monkeypatch
):
    row = register(models.linear_onnx(tmp_path / "source"))
    version, asked = ModelVersion.objects.get().snapshot(), []
    ModelVersion.objects.update(status="pending")
    monkeypatch.setitem(inheritance._inherited, version.uid, ("3.11", {"rates": "1.0"}))
    monkeypatch.setattr(Provider, "from_releases", lambda _, *releases: asked.append(releases))
    for _ in range(2):
        load(row, version=version)
    assert asked == [("3.11", {"rates": "1.0"})] * 2


def test_a_failed_write_of_the_proof_delays_a_new_version_but_not_a_stored_one(
    tmp_path, monkeypatch
):
    row = register(models.linear_onnx(tmp_path / "source"))
    version = ModelVersion.objects.get().snapshot()
    Proof.objects.all().delete()

    def locked(*_, **__):
        raise OperationalError("database is locked")

    monkeypatch.setattr(Proof, "save", locked)
    load(row)
    ModelVersion.objects.update(status="pending")
    with pytest.raises(OperationalError):
        load(row, version=version)


def test_after_an_upgrade_without_a_restart_a_version_gets_a_new_process(tmp_path, monkeypatch):
    register(models.linear_onnx(tmp_path / "source"))
    version = ModelVersion.objects.get().snapshot()
    assert any(each.name.startswith("onnxruntime-") for each in installed._AT_START)
    (package := tmp_path / "onnxruntime-1.0.dist-info").mkdir()
    monkeypatch.setattr(installed, "_AT_START", [package])
    assert may_share_process(version, "cpu", first=True)
    package.rename(tmp_path / "onnxruntime-2.0.dist-info")
    assert not may_share_process(version, "cpu", first=True)


def test_registration_refuses_a_varying_output_that_does_not_exist(tmp_path):
    with pytest.raises(
        InvalidConfig, match=r"varying_outputs\[0\]: unknown output 'z'; expected y"
    ):
        register(models.linear_onnx(tmp_path / "source"), {"varying_outputs": ["z"]})


def test_a_proof_in_a_later_format_is_not_guessed_at(tmp_path):
    row = register(models.linear_onnx(tmp_path / "source"))
    Proof.objects.update(format=2)
    with pytest.raises(BatchlineError, match="upgrade this worker"):
        load(row)


def test_the_admin_shows_the_proof_and_deletes_it_with_its_model(tmp_path, admin_client):
    row = register(models.linear_onnx(tmp_path / "source"))
    Proof.objects.update(last_check="<b>expected</b>")
    page = admin_client.get(f"/admin/registry/modelversion/{row.pk}/change/").text
    assert f"onnxruntime {Proof.objects.get().packages['onnxruntime']}" in page
    assert "&lt;b&gt;expected" in page
    admin_client.post(f"/admin/registry/registeredmodel/{row.model_id}/delete/", {"post": "yes"})
    assert not Proof.objects.exists()
