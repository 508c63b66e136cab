"""A model's process, and the runtimes' own tests, on other Pythons and on older frameworks."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from batchline.core.config.version_config import parse_config
from batchline.core.data.checks import check_rows
from batchline.core.data.tensors import DTYPES, TEXTS
from batchline.core.data.values import to_plain
from batchline.core.versions import Version
from tests.support.inspected import pending
from tests.support.models import tensor, write_files
from workers.environments.building import open_environment
from workers.environments.needs import ceilings, needs
from workers.environments.steps import Steps
from workers.environments.uv import compile_lock
from workers.lifecycle.inspection.process import inspect_version
from workers.lifecycle.instances import start_instance

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[3]


def build(python, requirements):
    steps, requirements = Steps(print), [*allowed("python"), *requirements]
    lock = compile_lock(python, requirements, (), (), None, steps)
    lock = compile_lock(python, [*requirements, *ceilings(lock.packages)], (), (), None, steps)
    return open_environment(lock, "test", False, steps)


def allowed(runtime, translator=None):
    return needs(parse_config({"translator": translator}), runtime, "model")


def lowest(*what):
    """The oldest release of each package that is allowed."""
    return [line.partition(",")[0].replace(">=", "==") for line in allowed(*what)]


# It returns each number that it is sent as an array and as a list, in the datatype that is named.
CONVERTING = """
import numpy as np
from batchline import InvalidInput, Item, Options, Runtime, Signature, TensorSpec, Translator

class Model(Runtime):
    def predict(self, inputs, parameters):
        [(name, values)] = inputs.items()
        if name == "FP64" and (values == 13).any():
            raise InvalidInput("unlucky", name)
        return {parameters["to"]: values.tolist() if parameters["listed"] else values}
"""
NUMBERS = [name for name in DTYPES if name not in TEXTS]
EDGES = [0, 1, -1, 13, 0.5, 127, 128, -129, 255, 256, 65_504, 65_536, 2**24 + 1, 2**31, 2**32]
EDGES += [-(2**31) - 1, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1, 2.0**64, 1e39, 1e-46]
EDGES += ["NaN", "Infinity", True]


def conversions(folder, environment):
    """Each edge from each datatype to each other: its value, or its refusal. Also the modules."""
    specs = [tensor(name, name, optional=True) for name in NUMBERS]
    parameters = [
        {"name": "to", "type": "string", "default": "FP64"},
        {"name": "listed", "type": "boolean", "default": False},
    ]
    signature = {"inputs": specs, "outputs": specs, "parameters": parameters}
    config = {"signature": signature, "examples": [{"inputs": {"FP64": n}} for n in (1, 2)]}
    found = inspect_version(pending(config), folder, "cpu", lambda: True, environment)
    version = Version("uid", "model", 1, found.config, found.inspection, True)
    rows = [{name: edge} for name in NUMBERS for edge in EDGES]
    answers = []
    with closing(start_instance(version, folder, "cpu", environment, shared=False)) as instance:
        for given in ({"to": to, "listed": listed} for to in NUMBERS for listed in (False, True)):
            items = check_rows(version.signature, rows, [given] * len(rows))
            results = instance.run(items.blocks)
            results.count = len(rows)
            answers += [
                (given, *pair) for pair in zip(rows, results.rows(), strict=True) if pair[1]
            ]
        return answers, set(instance.modules())


def plain(given, row, answer):
    if isinstance(answer, dict):
        return given, row, to_plain(answer[given["to"]])
    return given, row, answer.code, answer.path


@pytest.mark.parametrize(
    ("python", "requirements"),
    [
        pytest.param("3.10", lowest("python"), marks=pytest.mark.small),
        ("3.12", ["numpy==1.26.4"]),
        ("3.13", []),
        ("3.14", []),
    ],
)
def test_models_process_gives_the_same_answers_and_refusals(tmp_path, python, requirements):
    environment = build(python, requirements)
    folder = write_files(tmp_path, {"model.py": CONVERTING})
    here, modules = conversions(folder, None)
    there, _ = conversions(folder, environment)

    assert [plain(*each) for each in there] == [plain(*each) for each in here]
    refused = [plain(*each)[2:] for each in there if each[1] == {"INT64": 256}]
    assert ("invalid_output", "UINT8") in refused
    assert (0,) not in refused
    assert modules.isdisjoint({"django", "celery", "redis", "yaml", "PIL", "httpx", "psutil"})


CORE = ["workers/execution/test_pad"]
TABLES = [f"workers/runtimes/test_{name}" for name in ("sklearn", "boosters", "tables", "releases")]
TABLES += ["workers/runtimes/test_trained_dtypes", "workers/runtimes/test_no_example"]
CONVERTED = ["workers/optimization/converters/tables/test_pipelines"]
GRAPHS = ["workers/runtimes/test_onnx"]
GRAPHS += [f"translators/test_{name}" for name in ("activation", "images", "tables", "texts")]
SKL2ONNX = "skl2onnx scikit-learn<1.10 pandas"
# Each is a Python, the releases, and the tests. Where scipy is held back, it is for training.
MATRIX = {
    "sklearn-1.0": (
        "3.10",
        "scikit-learn==1.0.2 pandas==1.5.0 scipy<1.11 xgboost==1.7.6 lightgbm==3.3.0 skops==0.9.0 "
        "mlflow-skinny==2.6.0",
        TABLES,
    ),
    "sklearn-1.2": (
        "3.11",
        "scikit-learn==1.2.2 pandas==2.0.3 scipy<1.14 xgboost==2.0.3 lightgbm==4.0.0 skops "
        "mlflow-skinny==2.9.2",
        TABLES,
    ),
    "sklearn-1.3": (
        "3.12",
        "scikit-learn==1.3.2 pandas<3 scipy<1.14 xgboost-cpu==2.1.4 lightgbm==4.3.0 skops "
        "mlflow-skinny==2.16.2",
        TABLES,
    ),
    "sklearn-1.6": (
        "3.13",
        "scikit-learn==1.6.1 pandas<3 xgboost-cpu==3.0.5 lightgbm==4.6.0 skops "
        "mlflow-skinny==2.22.0",
        TABLES,
    ),
    "newest": ("3.14", "scikit-learn pandas xgboost-cpu lightgbm skops mlflow-skinny", TABLES),
    "converted-oldest": (
        "3.10",
        "scikit-learn==1.6.1 pandas skl2onnx==1.20.0 onnxruntime==1.21.0",
        CONVERTED,
    ),
    "converted-newest": ("3.14", "scikit-learn pandas skl2onnx<1.21 onnxruntime", CONVERTED),
    "onnx-1.16": (
        "3.10",
        " ".join(
            [
                *lowest("onnx", "image"),
                *lowest("onnx", "text-embedding"),
                "skl2onnx==1.16.0 scikit-learn==1.3.2 pandas protobuf<5",
            ]
        ),
        [*GRAPHS, *CORE],
    ),
    "onnx-newest": (
        "3.14",
        " ".join([*allowed("onnx", "image"), *allowed("onnx", "text-embedding"), SKL2ONNX]),
        [*GRAPHS, *CORE],
    ),
    "tensorflow-2.15": (
        "3.10",
        "tensorflow-cpu==2.15.1 onnx==1.16.2",
        ["workers/runtimes/test_networks"],
    ),
}
TOOLS = ["pytest", "hypothesis", "pyyaml", "onnx", "httpx", "tqdm", "orjson"]


@pytest.mark.parametrize("name", MATRIX)
def test_runtimes_pass_their_tests(tmp_path, name):
    python, releases, files = MATRIX[name]
    environment = build(python, [*releases.split(), *TOOLS])
    (tmp_path / "pytest.ini").write_text("[pytest]")
    command = [environment.python, "-m", "pytest", "-c", tmp_path / "pytest.ini", "--rootdir", ROOT]
    command += ["--noconftest", "-p", "tests.support.without_server", "-p", "no:cacheprovider"]
    command += ["--import-mode=importlib", "--disable-warnings", "-q", "--tb=short"]
    command += [f"tests/{file}.py" for file in files]
    # PyPI's PyTorch is a CUDA build of several GB.
    command += ["-k", "keras"] if "tensorflow" in name else []
    variables = {"PATH": os.environ["PATH"], "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables["OMP_NUM_THREADS"] = "1"
    run = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr
