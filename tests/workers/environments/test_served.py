"""Models that other releases saved, on real workers, with packages from the real index."""

import json
import subprocess
import sys
from importlib.metadata import version as installed
from pathlib import Path

import numpy as np
import pytest
from uv import find_uv_bin

from tests.support.pages import ROOT
from tests.workers.runtimes.served import version_of

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

OLD = ["scikit-learn==1.3.2", "numpy<2"]
REPORTING = """
import os, sys
import numpy as np
import batchline

class Model(batchline.Runtime):
    def predict(self, inputs):
        import six
        said = f"{sys.version_info[0]}.{sys.version_info[1]} {six.__version__}"
        return {"said": np.array([said] * len(inputs["x"]), object)}
"""
SIGNATURE = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": []}],
    "outputs": [{"name": "said", "datatype": "STRING", "shape": []}],
}


def install(folder, *requirements):
    uv, python = find_uv_bin(), folder / "bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", python, *requirements], check=True)
    return python


def train(folder, kind, *requirements):
    python = install(folder / "venv", *requirements)
    script = Path(__file__).with_name("train.py")
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "PATH": "/usr/bin:/bin"}
    subprocess.run([python, "-I", script, folder, kind], check=True, cwd=folder, env=quiet)
    return folder


@pytest.fixture(scope="module")
def pickles(tmp_path_factory):
    return train(tmp_path_factory.mktemp("pickles"), "pickles", *OLD)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    frameworks = ["skops==0.10.0", "xgboost-cpu==2.1.4", "lightgbm==4.3.0", "lz4", "pandas<3"]
    mlflow = ["mlflow-skinny==2.16.2", "setuptools<81", "pip", "scipy<1.14"]
    return train(tmp_path_factory.mktemp("others"), "others", *OLD, *frameworks, *mlflow)


@pytest.fixture(scope="module")
def stack(make_module_stack):
    return make_module_stack()


def assert_answers(stack, ref, folder, model):
    answers = json.loads((folder / "answers.json").read_text())
    name = version_of(stack, ref)["signature"]["inputs"][0]["name"]
    reply = stack.predict(ref, *({name: row} for row in answers["rows"]), timeout_ms=85_000).json()
    assert reply["errors"] == 0, reply
    outputs = [result["outputs"] for result in reply["results"]]
    served = [each.get("probabilities") or each["prediction"] for each in outputs]
    np.testing.assert_allclose(served, answers[model], atol=1e-5)


def register(stack, *arguments, config=None, **options):
    given = ["--config", "-"] if config else []
    return stack.cli(
        "register", *arguments, *given, input=json.dumps(config), timeout=800, **options
    )


def built(stack):
    return json.loads(stack.cli("environment", "list", "--json").stdout)


@pytest.mark.small
def test_old_pickles_give_their_own_releases_answers_from_one_environment(stack, pickles):
    first = register(stack, "forest", pickles / "forest.joblib", "--trust-code")
    second = register(stack, "boosting", pickles / "boosting.pkl", "--trust-code")
    assert_answers(stack, "forest@1", pickles, "forest")
    assert_answers(stack, "boosting@1", pickles, "boosting")
    assert "building the environment" in first.stderr
    assert "building the environment" not in second.stderr
    lock = version_of(stack, "forest@1")["lock"]
    assert "scikit-learn==1.3.2" in lock["packages"]
    assert not any(pin.startswith(("django", "celery", "redis")) for pin in lock["packages"])
    [environment] = [each for each in built(stack) if "forest@1" in each["versions"]]
    assert (environment["packages"], "boosting@1" in environment["versions"]) == (
        lock["packages"],
        True,
    )


def test_tune_times_a_version_in_its_environment(stack, pickles):
    register(stack, "tuned", pickles / "boosting.pkl", "--trust-code")
    options = ["--batch-sizes", "1,4", "--seconds", "0", "--p99", "60000", "--json"]
    report = json.loads(stack.cli("tune", "tuned", *options).stdout)
    assert [point["max_items"] for point in report["points"]] == [1, 4]


def test_a_config_that_names_another_release_than_the_pickles_fails_and_names_both(stack, pickles):
    here = installed("scikit-learn")
    config = {"environment": {"requirements": [f"scikit-learn=={here}"]}}
    source = pickles / "forest.joblib"
    failed = register(stack, "forced", source, "--trust-code", config=config, check=False)
    assert f"saved by scikit-learn 1.3.2 and would run on {here}" in failed.stderr


def test_two_versions_run_on_two_pythons_with_two_releases_of_a_library(stack, tmp_path):
    (tmp_path / "model.py").write_text(REPORTING)
    wanted = {"3.10": "1.15.0", "3.14": "1.16.0"}
    for python, six in wanted.items():
        environment = {"python": python, "requirements": [f"six=={six}"]}
        config = {"environment": environment, "signature": SIGNATURE}
        register(stack, "teams", tmp_path, "--trust-code", config=config)
    said = [stack.predict(f"teams@{n}", {"x": 1}).json()["results"][0]["outputs"] for n in (1, 2)]
    assert said == [{"said": f"{python} {six}"} for python, six in wanted.items()]


@pytest.mark.parametrize(
    ("source", "model", "trust"),
    [
        ("flavour", "forest", ["--trust-code"]),
        ("pyfunc", "pyfunc", ["--trust-code"]),
        ("lz4.joblib", "forest", ["--trust-code"]),
        ("forest.skops", "forest", []),
    ],
)
def test_mlflow_skops_and_lz4_files_get_their_releases(stack, others, source, model, trust):
    ref = register(stack, source.replace(".", "-"), others / source, *trust).stdout.strip()
    assert_answers(stack, ref, others, model)
    assert "scikit-learn==1.3.2" in version_of(stack, ref)["lock"]["packages"]


def test_a_plain_install_serves_scikit_learn_xgboost_and_lightgbm(stack, pickles, others, tmp_path):
    python = install(tmp_path / "plain", ROOT, "--constraints", ROOT / "requirements.txt")
    assert subprocess.run([python, "-c", "import sklearn"], capture_output=True).returncode
    worker = [python, "-I", "-m", "batchline.cli", "worker", "--device", "cpu", "--pool", "plain"]
    stack._start(worker, "plain", {"PYTHONPATH": ""})
    plain = {"pool": "plain"}
    register(stack, "plain", others / "model.ubj", config=plain)
    register(stack, "plain", others / "model.lgb", config=plain)
    register(stack, "plain", pickles / "forest.joblib", "--trust-code", config=plain)
    assert_answers(stack, "plain@1", others, "xgboost")
    assert_answers(stack, "plain@2", others, "lightgbm")
    assert_answers(stack, "plain@3", pickles, "forest")

    (tmp_path / "model.py").write_text(
        REPORTING.replace("import os, sys", "import sys, pandas").replace(
            "import six", "six = pandas"
        )
    )
    config = plain | {"signature": SIGNATURE}
    register(stack, "plain", tmp_path / "model.py", "--trust-code", config=config)
    assert any(
        pin.startswith("pandas==") for pin in version_of(stack, "plain@4")["lock"]["packages"]
    )


def test_a_machine_with_no_index_serves_what_was_built_ahead(make_stack, pickles, tmp_path):
    stack = make_stack(BATCHLINE_BUILD=0, BATCHLINE_PACKAGE_INDEX=tmp_path)
    source = pickles / "boosting.pkl"
    refused = register(stack, "boosting", source, "--trust-code", check=False).stderr
    assert (
        f"scikit-learn 1.3.2, and the worker has scikit-learn {installed('scikit-learn')}"
        in refused
    )
    assert "BATCHLINE_BUILD=0" in refused

    ahead = ["environment", "build", "--file", source, "--trust-code"]
    name = stack.cli(*ahead, env={"BATCHLINE_PACKAGE_INDEX": ""}).stdout.strip()
    assert stack.cli("environment", "collect").stdout == ""
    register(stack, "boosting", source, "--trust-code")
    assert_answers(stack, "boosting@2", pickles, "boosting")
    assert stack.cli("environment", "build").stdout == f"boosting@2 {name}\n"


def test_a_stored_version_with_an_old_pickle_gets_its_environment_at_its_next_load(stack, pickles):
    register(stack, "stored", pickles / "forest.joblib", "--trust-code")
    # As 0.2.0 stored it: the same files and config, and nothing about an environment.
    stack.python(
        "from msgspec.structs import replace\n"
        "from registry.models import ModelVersion\n"
        "row = ModelVersion.objects.get(model__name='stored')\n"
        "row.pk, row.uid, row.number = None, 'f' * 32, 7\n"
        "row.inspection = replace(row.inspection, lock=None, inspected_in=None)\n"
        "row.save()"
    )
    assert version_of(stack, "stored@7")["lock"] is None
    assert_answers(stack, "stored@7", pickles, "forest")
    assert "scikit-learn==1.3.2" in version_of(stack, "stored@7")["lock"]["packages"]
