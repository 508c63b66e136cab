"""The metrics of `evaluate` on a real table, against scikit-learn's on each library's answers."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import batchline
from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import table
from benchmarks.report import Report, Target, benchmark, progress

_FEATURES = ["bill_length_mm", "bill_depth_mm"]
# Each task's column of labels.
_TASKS = {"2 classes": "sex", "3 classes": "species", "regression": "body_mass_g"}


def _estimators(regresses: bool) -> Iterator[tuple[str, Any]]:
    from catboost import CatBoost, CatBoostClassifier, CatBoostRegressor
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
    from xgboost import XGBClassifier, XGBRegressor

    # So few trees give tied scores, and probabilities of exactly 0 and 1.
    forest = RandomForestRegressor if regresses else RandomForestClassifier
    yield "scikit-learn", forest(5, random_state=0)
    yield "XGBoost", (XGBRegressor if regresses else XGBClassifier)(n_estimators=20)
    yield "LightGBM", (LGBMRegressor if regresses else LGBMClassifier)(n_estimators=20, verbose=-1)
    cat: type[CatBoost] = CatBoostRegressor if regresses else CatBoostClassifier
    yield "CatBoost", cat(20, verbose=0, allow_writing_files=False)


def _judged(truth: Any, said: Any, scores: Any) -> dict[str, Any]:
    """Return scikit-learn's metrics. Answers in FP32 are widened first, as `evaluate` does."""
    from sklearn import metrics

    if scores is None:
        said = np.asarray(said, float)
        return {
            "mae": metrics.mean_absolute_error(truth, said),
            "rmse": metrics.root_mean_squared_error(truth, said),
            "r2": metrics.r2_score(truth, said),
        }
    scores, classes = np.asarray(scores, float), sorted(set(truth))
    averaging = {"pos_label": classes[1]} if len(classes) == 2 else {"average": "macro"}
    ranked = scores[:, 1] if len(classes) == 2 else scores
    # Widened, such probabilities add up to 1 less closely than scikit-learn expects of doubles.
    with warnings.catch_warnings(action="ignore"):
        return {
            "accuracy": metrics.accuracy_score(truth, said),
            "f1": metrics.f1_score(truth, said, **averaging),
            "roc_auc": metrics.roc_auc_score(truth, ranked, multi_class="ovr"),
            "log_loss": metrics.log_loss(truth, scores),
            "confusion_matrix": metrics.confusion_matrix(truth, said),
        }


def _as_onnx(model: Any, x: Any, file: Path) -> tuple[Any, Any]:
    """Save a scikit-learn model as skl2onnx does, and return ONNX Runtime's answers and scores."""
    import onnxruntime
    from skl2onnx import to_onnx

    rows = x.to_numpy(np.float32)
    file.write_bytes(to_onnx(model, rows[:1]).SerializeToString())
    said, *scores = onnxruntime.InferenceSession(file).run(None, {"X": rows})
    return said.ravel(), [list(row.values()) for row in scores[0]] if scores else None


@benchmark("evaluation")
def command() -> Report:
    """Evaluate three models of each table library on the Palmer penguins."""
    from tests.support.real_tables import penguins

    try:
        frame = penguins().dropna()
    except ModuleNotFoundError as error:
        raise BenchmarkFailed(f"needs {error.name}; run it with .venv-heavy/bin/python") from error
    gaps: dict[str, list[float]] = {}
    with (
        stacks.scratch() as folder,
        stacks.up(folder) as stack,
        batchline.Client(stack.url, stack.manage_key) as client,
    ):

        def compare(library: str, ref: str, rows: Any, said: Any, scores: Any, **more: Any) -> None:
            rows.to_csv(file := folder / "rows.csv", index=False)
            found = client.evaluate(ref, file, label="label", **more)
            expected = _judged(rows["label"], said, scores)
            if found["evaluated"] != len(rows) or found["metrics"].keys() != expected.keys():
                raise BenchmarkFailed(f"{ref} lacks rows or metrics: {found}")
            gap = max(np.abs(np.subtract(found["metrics"][n], expected[n])).max() for n in expected)
            gaps.setdefault(library, []).append(float(gap))
            progress(f"{ref}: {gap:.1e}")

        for label in _TASKS.values():
            regresses = label == "body_mass_g"
            for library, model in _estimators(regresses):
                # XGBoost takes only classes that count from 0.
                counts = library == "XGBoost" and not regresses
                y = frame[label].astype("category").cat.codes if counts else frame[label]
                train, x = frame[_FEATURES][::2], frame[_FEATURES][1::2]
                rows, name = x.assign(label=y), f"{library}-{label}".lower()
                ref = client.register(name, model.fit(train, y[::2]), example=train)
                scores = None if regresses else model.predict_proba(x)
                compare(library, ref, rows, np.ravel(model.predict(x)), scores)
                if library == "scikit-learn":
                    answers = _as_onnx(model, x, file := folder / "model.onnx")
                    ref = client.register(f"onnx-{label}", file)
                    compare("ONNX", ref, rows, *answers, columns=_FEATURES)
    lines = [(library, *(f"{gap:.1e}" for gap in each)) for library, each in gaps.items()]
    worst = max(map(max, gaps.values()))
    return Report(
        [table(("largest difference from scikit-learn", *_TASKS), lines)],
        [Target("the largest difference ÷ 1e-9", worst / 1e-9, "at most", 1)],
    )


if __name__ == "__main__":
    command()
