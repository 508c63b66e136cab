"""Read a scikit-learn estimator, running the file's code only if the version is trusted."""

import os
import pickle
import re
import warnings
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import joblib
import skops.io
from sklearn.exceptions import InconsistentVersionWarning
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
        "sklearn.compose._column_transformer.make_column_selector",
        "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
        "sklearn.feature_selection._univariate_selection.chi2",
        "sklearn.feature_selection._univariate_selection.f_classif",
        "sklearn.feature_selection._univariate_selection.f_regression",
        "sklearn.metrics._dist_metrics.EuclideanDistance64",
        "sklearn.metrics._scorer._PassthroughScorer",
        "sklearn.metrics._scorer._Scorer",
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
# Losses, and the measures that a search was scored by.
_PLAIN_FAMILIES = re.compile(
    r"sklearn\._loss\.loss\.Half\w+"
    r"|sklearn\.metrics\._(classification|ranking|regression)\.\w+_(score|error|loss)"
)


def read_estimator(file: Path, trusted: bool) -> tuple[Any, tuple[str, ...]]:
    """The estimator, and a note if another release of scikit-learn saved it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InconsistentVersionWarning)
        pickled = trusted and file.suffix.lower() != ".skops"
        estimator = joblib.load(file) if pickled else _read_skops(file, trusted)
    notes = {
        f"It was saved by scikit-learn {each.message.original_sklearn_version} and runs on "
        f"{each.message.current_sklearn_version}, which may give other results."
        for each in caught
        if isinstance(each.message, InconsistentVersionWarning)
    }
    return estimator, tuple(sorted(notes))


def _read_skops(file: Path, trusted: bool) -> Any:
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
        with Path(os.devnull).open("wb") as nowhere:
            _FileReaderCheck(nowhere).dump(estimator)
    return estimator


class _FileReaderCheck(pickle.Pickler):
    """Pickling is only the means to visit every object of an estimator; nothing is kept."""

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, CountVectorizer | HashingVectorizer) and part.input != "content":
            raise InvalidConfig(
                "its vectorizer would read the worker's files that callers name; train it with "
                'input="content" or, if you trust every caller, use --trust-code'
            )
        return NotImplemented
