"""Reads a scikit-learn estimator, running the file's code only if the version is trusted."""

import os
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import joblib
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

from batchline.core.errors import InvalidConfig

# What ordinary estimators hold beyond skops' own list. None of it runs a command or opens a file.
_PLAIN_TYPES = frozenset(
    {
        "collections.OrderedDict",
        "functools.partial",
        "lightgbm.basic.Booster",
        "lightgbm.sklearn.LGBMClassifier",
        "lightgbm.sklearn.LGBMRegressor",
        "numpy.dtype",
        "numpy.mean",
        "scipy.sparse._csr.csr_matrix",
        "sklearn.calibration._CalibratedClassifier",
        "sklearn.calibration._SigmoidCalibration",
        "sklearn.compose._column_transformer._RemainderColsList",
        "sklearn.compose._column_transformer.make_column_selector",
        "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
        "sklearn.feature_selection._univariate_selection.chi2",
        "sklearn.feature_selection._univariate_selection.f_classif",
        "sklearn.feature_selection._univariate_selection.f_regression",
        "sklearn.metrics._dist_metrics.EuclideanDistance",
        "sklearn.metrics._dist_metrics.EuclideanDistance64",
        "sklearn.metrics._scorer._PassthroughScorer",
        "sklearn.metrics._scorer._PredictScorer",
        "sklearn.metrics._scorer._Scorer",
        "sklearn.metrics._scorer._passthrough_scorer",
        "sklearn.model_selection._split.KFold",
        "sklearn.model_selection._split.StratifiedKFold",
        "sklearn.neighbors._kd_tree.KDTree",
        "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
        "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
        "sklearn.tree._tree.Tree",
        "sklearn.utils.validation.check_array",
        "xgboost.core.Booster",
        "xgboost.sklearn.XGBClassifier",
        "xgboost.sklearn.XGBRegressor",
    }
)
# `_loss` is what scikit-learn's compiled losses call their module.
_LIBRARIES = frozenset(
    {"sklearn", "_loss", "lightgbm", "xgboost", "numpy", "scipy", "pandas", "pyarrow"}
    | {"builtins", "collections", "copyreg", "functools"}
)
# Losses, and the measures that a search was scored by.
_PLAIN_FAMILIES = re.compile(
    r"sklearn\._loss\.(loss\.Half\w+|_loss\.CyHalf\w+|link\.(\w+Link|Interval|MultinomialLogit))"
    r"|sklearn\.ensemble\._gb_losses\.\w+(Deviance|Error|Loss|LossFunction)"
    r"|sklearn\.metrics\._(classification|ranking|regression)\.\w+_(score|error|loss)"
)


def read_estimator(file: Path, trusted: bool) -> Any:
    pickled = trusted and file.suffix.lower() != ".skops"
    estimator = joblib.load(file) if pickled else _read_skops(file, trusted)
    if hasattr(estimator, "inplace_predict"):
        problem = "it holds an XGBoost Booster; save that with save_model('model.ubj')"
        raise InvalidConfig(problem, file.name)
    if not (hasattr(estimator, "predict") or hasattr(estimator, "transform")):
        problem = f"it holds a {type(estimator).__name__}, which has no predict or transform"
        raise InvalidConfig(problem, file.name)
    return estimator


def holds_own_code(estimator: Any) -> bool:
    """Return whether any class or function in an estimator is from outside the usual libraries."""
    try:
        _visit(estimator, _refuse_own_code)
    except Exception:
        return True
    return False


def _read_skops(file: Path, trusted: bool) -> Any:
    # It imports every estimator that scikit-learn has, which a pickle need not wait for.
    import skops.io

    if not is_zipfile(file):
        raise InvalidConfig(
            "not a skops file; a pickle needs the suffix .pkl or .joblib", file.name
        )
    types = skops.io.get_untrusted_types(file=file)
    unknown = [
        name for name in types if name not in _PLAIN_TYPES and not _PLAIN_FAMILIES.fullmatch(name)
    ]
    if unknown and not trusted:
        problem = f"it holds {', '.join(unknown[:20])}; if you trust that code, use --trust-code"
        raise InvalidConfig(problem, file.name)
    estimator = skops.io.load(file, trusted=types)
    if not trusted:
        _visit(estimator, _refuse_file_reader)
    return estimator


def _visit(estimator: Any, check: Callable[[Any], None]) -> None:
    """Call `check` with every object of an estimator. Pickling is the means; nothing is kept."""

    class Visitor(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            check(part)
            return NotImplemented

    with Path(os.devnull).open("wb") as nowhere:
        Visitor(nowhere).dump(estimator)


def _refuse_own_code(part: Any) -> None:
    module = getattr(part, "__module__", None) or type(part).__module__
    if module.partition(".")[0] not in _LIBRARIES:
        raise InvalidConfig(f"it holds code from {module}")


def _refuse_file_reader(part: Any) -> None:
    if isinstance(part, CountVectorizer | HashingVectorizer) and part.input != "content":
        raise InvalidConfig(
            "its vectorizer would read the worker's files that callers name; train it with "
            'input="content" or, if you trust every caller, use --trust-code'
        )
