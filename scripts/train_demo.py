"""Rebuild the model of `batchline up --demo`: python scripts/train_demo.py [OUT]

The data is the 150 iris flowers that Edgar Anderson measured and R. A. Fisher published in "The
use of multiple measurements in taxonomic problems" (1936), as scikit-learn ships them.
"""

import sys
from pathlib import Path

from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

MODEL = Path(__file__).parent.parent / "batchline/demo/model/iris.onnx"


def train(path: Path) -> None:
    iris = load_iris()
    species = iris.target_names[iris.target]
    classifier = LogisticRegression(max_iter=1000)
    accuracy = cross_val_score(classifier, iris.data, species, cv=5).mean()
    model = to_onnx(
        classifier.fit(iris.data, species),
        name="iris",
        initial_types=[("measurements", FloatTensorType([None, 4]))],
        options={"zipmap": False},
        target_opset={"": 17, "ai.onnx.ml": 3},
    )
    model.doc_string = "Logistic regression on the iris data of Anderson and Fisher (1936)."
    path.write_bytes(model.SerializeToString())
    print(f"wrote {path}; accuracy over 5 folds: {accuracy:.3f}")


if __name__ == "__main__":
    train(Path(sys.argv[1]) if sys.argv[1:] else MODEL)
