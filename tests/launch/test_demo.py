import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_iris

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
