"""The package in libs/client, in an old training environment."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest

from workers.environments.pythons import find_python
from workers.environments.steps import Steps

ROOT = Path(__file__).parents[2]
LIBRARY = ROOT / "libs" / "client"

EVERY_MODULE = """
ONLY_FOR_THEIR_OBJECTS = '''
    catboost lightgbm mlflow onnx pandas sentence_transformers sklearn skops
    torch transformers xgboost
'''
import importlib, pkgutil, batchline, batchline.client
[getattr(batchline, name) for name in batchline.__all__]
for module in pkgutil.walk_packages(batchline.client.__path__, "batchline.client."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        if error.name not in ONLY_FOR_THEIR_OBJECTS.split():
            raise
"""
NOTEBOOK = """
import numpy as np, pandas as pd, batchline
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

seeded = np.random.default_rng(0)
X = pd.DataFrame({
    "town": seeded.choice(["Zürich", "Bern", None], 3000),
    "floor area": seeded.choice([40, 90, np.nan], 3000),
    "sold": pd.date_range("2024-03-01", periods=3000, freq="h", tz="Europe/Zurich"),
}, index=np.arange(3000)[::-1])
y = np.where((X["town"] == "Bern") ^ (seeded.random(3000) < 0.2), "yes", "no")
columns = make_column_transformer((OrdinalEncoder(), ["town"]), ("passthrough", ["floor area"]))
model = make_pipeline(columns, HistGradientBoostingClassifier(max_iter=5)).fit(X, y)

client = batchline.Client()
ref = client.register("light-client", model, example=X, metrics={"auc": np.float32(0.5)})
scores = client.predict(ref, X).to_pandas()
assert scores.index.equals(X.index)
np.testing.assert_allclose(scores["probabilities_yes"], model.predict_proba(X)[:, 1])
assert (scores["label"] == model.predict(X)).all()
"""


def test_both_packages_have_one_version():
    server, client = (tomllib.loads((f / "pyproject.toml").read_text()) for f in (ROOT, LIBRARY))
    assert client["project"]["version"] == server["project"]["version"]


@pytest.mark.heavy
@pytest.mark.small
@pytest.mark.timeout(900)
def test_it_brings_little_and_registers_and_scores_on_python_3_10_and_numpy_1(stack, tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    variables = os.environ | {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
    variables.pop("PYTHONPATH", None)

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pip(*arguments):
        return run("uv", "pip", *arguments, "--python", python)

    run("uv", "venv", "--python", find_python("3.10", Steps(print)), "venv")
    pip("install", "--reinstall-package", "batchline-client", LIBRARY, "numpy==1.26.4")
    installed = {package["name"] for package in json.loads(pip("list", "--format", "json"))}
    assert installed.isdisjoint({"django", "celery", "onnxruntime", "pyarrow", "pandas"})
    assert len(installed) < 20
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    assert not any((packages / name).exists() for name in ("registry", "inference", "workers"))
    run(python, "-c", EVERY_MODULE)

    pip("install", "numpy==1.26.4", "pandas==2.1.4", "scikit-learn==1.4.2", "skops")
    run(python, "-c", NOTEBOOK)
