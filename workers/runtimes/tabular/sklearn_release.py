"""Notices estimators that another release of scikit-learn saved, whose answers can be wrong."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import sklearn
from sklearn.base import BaseEstimator

from batchline.core.errors import InvalidConfig

T = TypeVar("T")

_saved_by: ContextVar[set[str]] = ContextVar("saved_by")
_restore = BaseEstimator.__setstate__


def _restore_and_record(estimator: Any, state: dict[str, Any]) -> None:
    if release := state.get("_sklearn_version"):
        _saved_by.get(set()).add(release)
    _restore(estimator, state)


# scikit-learn only warns, and a loader thread cannot count on catching a warning: each prediction
# in another thread swaps the process's handlers.
BaseEstimator.__setstate__ = _restore_and_record


def read_with_doubt(read: Callable[[], T]) -> tuple[T, str]:
    """Call `read`. Return its result, and a `BuiltIn.doubt` if another minor release saved it."""
    releases: set[str] = set()
    token = _saved_by.set(releases)
    try:
        return read(), _doubt(releases)
    except Exception as error:
        if doubt := _doubt(releases):
            raise InvalidConfig(doubt) from error
        raise
    finally:
        _saved_by.reset(token)


def _doubt(releases: set[str]) -> str:
    here = sklearn.__version__
    for release in sorted(releases):
        if release.split(".")[:2] != here.split(".")[:2]:
            return (
                f"the model was saved by scikit-learn {release} and the worker has {here}, on "
                f"which its answers can be wrong; train it again with {here}, export it to ONNX, "
                f"or register it in a pool whose workers have {release}"
            )
    return ""
