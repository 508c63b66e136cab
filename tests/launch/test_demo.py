import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import yaml
from sklearn.datasets import load_iris

from tests.support.inspected import loaded

ROOT = Path(__file__).parents[2]


def test_the_demo_knows_its_flowers_and_its_script_rebuilds_it(tmp_path):
    iris = load_iris()
    subprocess.run([sys.executable, ROOT / "scripts/train_demo.py", tmp_path / "new"], check=True)
    (labels, shipped), (_, rebuilt) = (
        onnxruntime.InferenceSession(path).run(None, {"measurements": iris.data.astype("float32")})
        for path in (ROOT / "batchline/demo/model/iris.onnx", tmp_path / "new")
    )
    assert np.mean(labels == iris.target_names[iris.target]) > 0.95
    np.testing.assert_allclose(rebuilt, shipped, atol=0.01)


def test_the_demo_names_its_columns_and_classes():
    demo = ROOT / "batchline/demo"
    config = yaml.safe_load((demo / "config.yaml").read_text())
    signature = loaded(demo / "model", config).version.signature
    iris = load_iris()
    names = [name.removesuffix(" (cm)").replace(" ", "_") for name in iris.feature_names]
    assert list(signature.inputs[0].columns) == names
    assert {spec.classes for spec in signature.outputs} == {tuple(iris.target_names)}
