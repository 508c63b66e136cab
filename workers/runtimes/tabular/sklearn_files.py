"""Reads a scikit-learn estimator, running the file's code only if the version is trusted."""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import joblib
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

from batchline.core.config.skops_types import import_skops, needing_trust
from batchline.core.errors import InvalidConfig

# `_loss` is what scikit-learn's compiled losses call their module.
_LIBRARIES = frozenset(
    {"sklearn", "_loss", "catboost", "lightgbm", "xgboost", "numpy", "scipy", "pandas", "pyarrow"}
    | {"builtins", "collections", "copyreg", "functools"}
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
    skops = import_skops()
    if not is_zipfile(file):
        raise InvalidConfig(
            "not a skops file; a pickle needs the suffix .pkl or .joblib", file.name
        )
    types = skops.get_untrusted_types(file=file)
    unknown = needing_trust(types)
    if unknown and not trusted:
        problem = f"it holds {', '.join(unknown[:20])}; if you trust that code, use --trust-code"
        raise InvalidConfig(problem, file.name)
    estimator = skops.load(file, trusted=types)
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
