"""What a version asks for, from its config and its files, and what it may have without trust."""

import pickle
from importlib.metadata import version as installed

import joblib
import pytest
import sklearn.base
import yaml
from sklearn.linear_model import LinearRegression

from batchline.core.config.environment import Lock
from batchline.core.config.version_config import parse_config, read_config
from batchline.core.errors import Forbidden, InvalidConfig, TooLarge
from registry.versions.checks import check_version
from workers.environments.plan import make_plan, request_for_gpu, request_for_releases
from workers.environments.pythons import OWN_PYTHON

OTHER_PYTHON = "3.12" if OWN_PYTHON != "3.12" else "3.11"


@pytest.fixture
def plan(tmp_path):
    def make(files, config=None, trusted=True, device="cpu", found=None):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return make_plan(parse_config(config), tmp_path, trusted, device, found or {})

    return make


def pickled_by(release):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", release)
        return pickle.dumps(LinearRegression())


def asked(plan):
    """The requirements that are not batchline's own, all of which have a lower bound."""
    return [text for text in plan.request.requirements if ">=" not in text]


def fits(plan):
    return not (plan.unmet or plan.unmet_listed)


def registered(requirement, trusted):
    config = parse_config({"environment": {"requirements": ["numpy==1.26.4", requirement]}})
    return check_version(config, ["model.onnx"], trusted)


@pytest.mark.parametrize(
    "text", ["scikit-learn==1.3.2", "Scikit_Learn == 1.3.2", "onnxruntime-gpu==1.19.0"]
)
def test_an_exact_release_of_a_known_framework_needs_no_trust(text):
    assert registered(text, False).environment.requirements[1] == text


@pytest.mark.parametrize(
    "text",
    [
        "six==1.16.0",
        "numpy<2",
        "numpy",
        "numpy==1.*",
        "pandas[all]==2.2.0",
        "mlflow==3.0.0",
        "skops==0.11.0",
        "numpy @ https://me:hush@packages.example/numpy-1.26.4-py3-none-any.whl",
    ],
)
def test_any_other_requirement_needs_trust(text, plan):
    with pytest.raises(
        Forbidden, match=r"^environment.requirements\[1\]: .*--trust-code"
    ) as caught:
        registered(text, False)
    assert "hush" not in str(caught.value)
    assert registered(text, True)
    with pytest.raises(Forbidden):
        plan({"model.onnx": ""}, {"environment": {"requirements": [text]}}, trusted=False)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "--index-url=https://packages.example",
        "-e .",
        "./wheel.whl",
        "scikit-learn=1.3.2",
        "numpy==1.26.4 --no-binary=:all:",
        "numpy==1.26.4\n--no-index",
        'numpy==1.26.4; os_name != "\n--no-index\n"',
        'numpy==1.26.4; os_name != " --no-index"',
        "six @ https://packages.example/${UV_DEFAULT_INDEX}",
        "six===1\\",
        "six; " + "(" * 400,
    ],
)
def test_text_that_is_no_requirement_is_refused_even_with_trust(text):
    with pytest.raises(InvalidConfig, match=r"^environment.requirements\[1\]: expected a"):
        registered(text, True)


def test_python_may_be_written_without_quotes_and_must_be_supported():
    assert read_config("environment: {python: 3.10}").environment.python == "3.10"
    assert read_config("environment: {python: 3.12}").environment.python == "3.12"
    with pytest.raises(InvalidConfig, match=r"^environment.python: expected one of 3.10, .*'3.9'"):
        check_version(read_config("environment: {python: 3.9}"), ["model.onnx"], False)


def test_the_workers_packages_fit_what_they_meet(plan):
    pins = [f"numpy=={installed('numpy')}", "Django>=5", 'six==0.1; python_version < "3"']
    assert fits(plan({"model.onnx": ""}, {"environment": {"python": OWN_PYTHON}}))
    assert fits(plan({}, {"environment": {"requirements": pins}}))
    assert not fits(plan({}, {"environment": {"python": OTHER_PYTHON}}))
    assert not fits(plan({}, {"environment": {"requirements": ["celery[cassandra]"]}}))


def test_a_pickle_asks_for_the_release_that_saved_it(plan):
    old = plan({"model.pkl": pickled_by("1.3.2"), "requirements.txt": "scikit-learn>=1.5\n"})
    assert asked(old) == ["scikit-learn==1.3.2"]
    assert "scikit-learn>=1.5" not in old.request.requirements
    here = installed("scikit-learn")
    assert old.unmet == (
        f"it was saved by scikit-learn 1.3.2, and the worker has scikit-learn {here}",
    )
    assert fits(
        plan(
            {"model.pkl": pickled_by(here.rpartition(".")[0] + ".99")},
            {"environment": {"requirements": []}},
        )
    )


def test_a_compressed_pickle_beside_a_model_py_is_read_and_not_run(plan, tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    monkeypatch.setattr(sklearn.base, "__version__", "1.3.2")
    joblib.dump([Trap(), LinearRegression()], tmp_path / "weights.joblib", compress=3)
    assert asked(plan({"model.py": ""})) == ["scikit-learn==1.3.2"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.sav", "model.bin", "saved/forest"])
def test_a_pickle_beside_a_model_py_may_have_any_name(plan, name):
    made = plan({"model.py": "", "notes.txt": "sklearn.", name: pickled_by("1.3.2")})
    assert (asked(made), made.unsafe_here) == (["scikit-learn==1.3.2"], True)


def test_pickles_of_two_minor_releases_fail_until_the_config_names_one(plan):
    files = {"model.py": "", "a.pkl": pickled_by("1.3.2"), "b.pkl": pickled_by("1.3.0")}
    assert asked(plan(files)) == ["scikit-learn==1.3.2"]
    with pytest.raises(InvalidConfig, match=r"a\.pkl .* 1\.3\.2 and c\.pkl by 1\.5\.1"):
        plan({"c.pkl": pickled_by("1.5.1")})
    for chosen in (["scikit-learn==1.3.2"], ["scikit-learn==1.5.1"]):
        assert asked(plan({}, {"environment": {"requirements": chosen}})) == chosen


def test_the_config_replaces_the_list_and_keeps_the_pickles_release_unless_it_names_one(plan):
    files = {"model.pkl": pickled_by("1.3.2"), "requirements.txt": "six==1.15.0"}
    given = plan(files, {"environment": {"requirements": ["numpy<2"]}})
    assert asked(given) == ["numpy<2", "scikit-learn==1.3.2"]
    named = plan(files, {"environment": {"requirements": ["scikit-learn==1.3.1"]}})
    assert asked(named) == ["scikit-learn==1.3.1"]
    here = f"scikit-learn=={installed('scikit-learn')}"
    assert fits(plan(files, {"environment": {"requirements": [here]}}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_list_is_read_as_people_save_it(plan, encoding):
    text = (
        "# café\r\n--proxy https://me:hush@packages.example\r\n\r\n"
        "Six==1.15.0 \\\r\n    --hash=sha256:00\r\n  torch==2.1.0+cu118  # GPU\r\n"
        "-r more/base.txt\r\n-e .\r\nidna @ file:///croot/idna_1/work\r\n-r ../outside.txt"
    )
    files = {"more/base.txt": "tqdm==4.0.0\n-r ../requirements.txt", "../outside.txt": "rich"}
    made = plan({"model.py": "", "requirements.txt": text.encode(encoding), **files})
    assert asked(made) == ["six==1.15.0", "torch==2.1.0", "tqdm==4.0.0"]
    assert "-e ." in made.notes[0]
    assert "hush" not in made.notes[0]


def test_without_trust_a_list_gives_only_exact_frameworks_that_the_model_uses(plan):
    listed = "onnxruntime==1.19.2\ntorch==2.1.0\nsix==1.15.0\nnumpy<2\n"
    made = plan({"model.onnx": "", "requirements.txt": listed}, trusted=False)
    assert asked(made) == ["onnxruntime==1.19.2"]
    assert "--trust-code: six==1.15.0, numpy<2." in made.notes[0]
    assert fits(plan({"requirements.txt": "six==1.15.0\ntorch==2.1.0"}, trusted=False))


@pytest.mark.parametrize(
    "option",
    [
        "-i https://packages.example",
        "--extra-index-url=https://packages.example/simple",
        "--find-links ./wheels",
    ],
)
def test_packages_of_a_lists_own_index_are_not_looked_for_on_pypi(plan, settings, option):
    files = {"model.py": "", "requirements.txt": f"{option}\nours\nscipy==1.11.4"}
    assert asked(plan(files)) == ["scipy==1.11.4"]
    settings.BATCHLINE_PACKAGE_INDEX = "https://packages.example"
    assert asked(plan(files)) == ["ours", "scipy==1.11.4"]


def test_an_old_numpy_that_is_listed_for_another_python_bounds_only_that_one(plan):
    listed = 'numpy==1.24.4 ; python_version < "3.9"\nnumpy ; python_version >= "3.9"'
    made = plan({"model.py": "", "requirements.txt": listed})
    assert asked(made) == ['numpy<2; python_version < "3.9"']
    assert fits(made)


def test_what_is_never_installed_is_no_reason_to_build(plan):
    listed = "batchline==0.1.0\npywin32==306\npkg_resources==0.0.0"
    assert fits(plan({"model.py": "", "requirements.txt": listed}))


def test_a_list_that_is_too_long_is_refused(plan):
    with pytest.raises(TooLarge, match=r"^requirements\.txt: "):
        plan({"model.py": "", "requirements.txt": "six\n" * 2000})


def test_mlflows_files_give_the_python_and_the_packages(plan):
    flavors = {
        "python_function": {"python_version": f"{OTHER_PYTHON}.4"},
        "sklearn": {"sklearn_version": "1.3.2"},
    }
    conda = {
        "dependencies": ["python=3", {"pip": ["mlflow==2.9.2", "numpy==1.24.3", "six==1.15.0"]}]
    }
    files = {"MLmodel": yaml.dump({"flavors": flavors}), "conda.yaml": yaml.dump(conda)}
    native = plan({"model.pkl": pickled_by("1.3.2"), **files})
    assert native.request.python == OTHER_PYTHON
    assert asked(native) == ["numpy<2", "scikit-learn==1.3.2", "six==1.15.0"]
    through = plan({}, {"runtime": "mlflow", "runtime_options": {"file": "MLmodel"}})
    assert "mlflow==2.9.2" in asked(through)
    assert not any("skinny" in text for text in through.request.requirements)


def test_a_gpu_worker_gets_the_gpu_build_of_onnx_runtime(plan, tmp_path):
    def runtimes(request):
        return {text.partition("]")[0] for text in request.requirements if "onnxruntime" in text}

    gpu = {"onnxruntime-gpu[cuda,cudnn"}
    assert fits(plan({"model.onnx": ""}, trusted=False))
    made = plan({}, trusted=False, device="cuda:0")
    assert (fits(made), runtimes(made.request)) == (False, gpu)
    pins = {"onnxruntime": "1.22.0", "six": "1.15.0"}
    again = request_for_releases(parse_config({}), tmp_path, False, "cuda:0", "3.11", pins)
    assert (runtimes(again), "six==1.15.0" in again.requirements) == (gpu, False)

    lock = Lock("3.11", ("numpy==2.0.0", "onnxruntime==1.22.0"))
    swapped = ("numpy==2.0.0", "onnxruntime-gpu[cuda,cudnn]==1.22.0")
    assert request_for_gpu(lock, "onnx", False).requirements == swapped
    assert request_for_gpu(lock, "python", True) is None


def test_a_recorded_package_that_nobody_named_is_not_looked_up_on_pypi(tmp_path, settings):
    (tmp_path / "model.py").touch()
    link = "linked @ https://packages.example/linked-1.0-py3-none-any.whl"
    config = parse_config({"environment": {"requirements": ["named", link]}})
    pins = dict.fromkeys(["private", "named", "linked", "scipy"], "1.0")

    def fetched():
        request = request_for_releases(config, tmp_path, True, "cpu", "3.11", pins)
        assert "private==1.0" in request.constraints
        return {text.replace(" ", "") for text in request.requirements if text.startswith((*pins,))}

    settings.BATCHLINE_PACKAGE_INDEX = ""
    assert fetched() == {"named==1.0", "scipy==1.0", link.replace(" ", "")}
    settings.BATCHLINE_PACKAGE_INDEX = "https://packages.example"
    assert "private==1.0" in fetched()
