"""Refuses estimators that another release of scikit-learn saved, whose answers can be wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.base import BaseEstimator

from workers.runtimes.tabular.releases import check_release


@contextmanager
def same_release() -> Iterator[None]:
    """Raise InvalidConfig if an estimator that is read meanwhile is of another minor release.

    It sees what `releases.check_file` cannot, such as a pickle that a model's own code unpacks.
    """
    releases: set[str] = set()
    restore = BaseEstimator.__setstate__

    def restore_and_record(estimator: Any, state: dict[str, Any]) -> None:
        if release := state.get("_sklearn_version"):
            releases.add(release)
        restore(estimator, state)

    # scikit-learn only warns, and a model's own code may silence warnings.
    BaseEstimator.__setstate__ = restore_and_record
    try:
        yield
    finally:
        BaseEstimator.__setstate__ = restore
        for release in sorted(releases):
            check_release("scikit-learn", release)
