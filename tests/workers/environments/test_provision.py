"""Which environment a version is tried in. The packages are empty, and no model is loaded."""

import pytest
import sklearn

from batchline.core.config.environment import Lock
from batchline.core.config.version_config import parse_config
from batchline.core.errors import InvalidConfig
from batchline.core.versions import InspectionResult, Version
from tests.support.inspected import pending
from tests.support.wheels import write_wheel
from tests.workers.environments.test_plan import pickled_by
from workers.environments.provision import Provider
from workers.environments.pythons import OWN_PYTHON
from workers.lifecycle.loading import explained, make_runtime

BASE = {"numpy": "2.0.0", "msgspec": "0.19.0", "ml_dtypes": "0.5.0"}
LOCK = Lock(OWN_PYTHON, ("pear==1.0",))


@pytest.fixture
def provider(wheels, tmp_path):
    for name, release in BASE.items():
        write_wheel(wheels, name, release)
    folder = tmp_path / "model"
    folder.mkdir()

    def make(listed, config=None, file="model.py", device="cpu", **inspection):
        (folder / file).touch()
        (folder / "requirements.txt").write_text(listed)
        found, trusted = InspectionResult(**inspection), file == "model.py"
        version = Version("uid", "m", 1, parse_config(config), found, trusted)
        return Provider(version, folder, device, say=[].append)

    return make


def packages(environment):
    """What is installed there, beyond what every model needs. None for the worker's packages."""
    if environment is None:
        return None
    found = environment.python.parents[1].glob("lib/*/site-packages/*.dist-info")
    return sorted(each.stem for each in found if each.name.partition("-")[0] not in BASE)


def test_nothing_is_built_if_the_workers_packages_fit(provider, settings):
    provided = provider("numpy\nDjango>=5").derive(packages)
    assert (provided.result, provided.lock) == (None, None)
    assert not settings.BATCHLINE_ENVIRONMENTS.exists()


def test_a_known_framework_that_the_load_misses_is_added_and_no_other_package(provider, wheels):
    write_wheel(wheels, "lightgbm", "4.0.0")

    def importing(module):
        def attempt(environment):
            if not any(name.startswith(module) for name in packages(environment)):
                raise InvalidConfig(f"ModuleNotFoundError: No module named '{module}'")
            return packages(environment)

        return attempt

    assert provider("pear").derive(importing("lightgbm")).result == ["lightgbm-4.0.0", "pear-2.0"]
    with pytest.raises(InvalidConfig, match=r"'apple'\. Name its package in environment"):
        provider("pear").derive(importing("apple"))


def test_a_pickle_that_only_a_load_shows_gets_its_release(provider, wheels, tmp_path):
    write_wheel(wheels, "scikit_learn", "1.3.2")
    folder = tmp_path / "model"

    def load(release, config=None):
        (folder / "model.py").write_text(
            "import pickle, warnings, batchline\n"
            "warnings.simplefilter('ignore')\n"
            "class Model(batchline.Runtime):\n"
            f"    def load(self, path, device): pickle.loads({pickled_by(release)!r})\n"
            "    def predict(self, inputs): pass\n"
        )
        with explained(folder):
            make_runtime(pending(config), folder).load(folder, "cpu")

    def attempt(environment):
        return packages(environment) or load("1.3.2")

    assert provider("").derive(attempt).result == ["scikit_learn-1.3.2"]
    load(sklearn.__version__.rpartition(".")[0] + ".99")
    load("1.3.2", {"environment": {"requirements": [f"scikit-learn=={sklearn.__version__}"]}})


def test_a_version_that_cannot_load_without_an_untrusted_requirement_names_it(provider):
    def attempt(environment):
        raise InvalidConfig("loading failed")

    untrusted = provider("apple==1.0", file="model.onnx")
    assert untrusted.derive(packages).result is None
    with pytest.raises(InvalidConfig, match=r"loading failed.*--trust-code: apple==1\.0"):
        untrusted.derive(attempt)


def test_a_failed_build_says_why_it_was_needed_and_why_it_failed(provider):
    with pytest.raises(InvalidConfig, match=r"it lists pear==3\.0.*no version of pear==3\.0"):
        provider("pear==3.0").derive(packages)


def test_a_stored_lock_is_not_resolved_again(provider):
    stored = provider("pear", inspected_in="environment", lock=LOCK)
    assert stored.restore(packages).result == ["pear-1.0"]


def test_a_lock_that_came_later_is_used_only_where_the_workers_packages_do_not_fit(provider):
    later = {"inspected_in": "worker", "lock": LOCK}
    assert provider("pear", **later).restore(packages).result == ["pear-1.0"]
    assert provider("numpy", **later).restore(packages).result is None


def test_a_version_from_before_environments_is_not_moved_for_what_it_lists(provider):
    assert provider("pear").restore(packages).result is None
    assert provider("six\n" * 2000).restore(packages).result is None


def test_a_ready_version_falls_back_on_the_worker_only_for_what_it_merely_lists(provider, settings):
    settings.BATCHLINE_BUILD = False
    assert provider("pear", inspected_in="worker").restore(packages).result is None
    config = {"environment": {"requirements": ["pear"]}}
    with pytest.raises(InvalidConfig, match="BATCHLINE_BUILD=0"):
        provider("", config, inspected_in="worker").restore(packages)
    with pytest.raises(InvalidConfig, match="BATCHLINE_BUILD=0"):
        provider("pear", inspected_in="environment", lock=LOCK).restore(packages)


def test_a_stored_pickle_of_another_release_never_falls_back(provider, tmp_path, settings):
    settings.BATCHLINE_BUILD = False
    (tmp_path / "model/weights.pkl").write_bytes(pickled_by("1.3.2"))
    with pytest.raises(
        InvalidConfig, match=r"scikit-learn 1\.3\.2, and the worker has scikit-learn"
    ):
        provider("").restore(packages)


def test_a_gpu_worker_installs_the_gpu_build_of_the_locked_release(provider, wheels):
    for release in ("1.20.0", "1.21.0"):
        write_wheel(wheels, "onnxruntime_gpu", release)
    lock = Lock(OWN_PYTHON, ("onnxruntime==1.20.0",))
    stored = {"inspected_in": "environment", "lock": lock}
    gpu = provider("", {"runtime": "onnx"}, "model.onnx", "cuda:0", **stored)
    assert gpu.restore(packages).result == ["onnxruntime_gpu-1.20.0"]
