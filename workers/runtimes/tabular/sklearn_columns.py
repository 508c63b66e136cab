"""Follows each column through a fitted estimator, to learn what it holds and whether it is used."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from batchline.core.config.version_config import VersionConfig
from workers.runtimes.tabular import categories

# For each of a step's columns, the input whose values it still holds, or None. It may stop short.
Sources = Sequence[str | None]

# The estimators that pass their columns on unchanged, and the attribute that holds the next ones.
_WRAPPERS = {
    "CalibratedClassifierCV": "calibrated_classifiers_",
    "_CalibratedClassifier": "estimator",
    "FrozenEstimator": "estimator",
    "FixedThresholdClassifier": "estimator_",
    "TunedThresholdClassifierCV": "estimator_",
    "TransformedTargetRegressor": "regressor_",
    "HistGradientBoostingClassifier": "_preprocessor",
    "HistGradientBoostingRegressor": "_preprocessor",
    "MultiOutputClassifier": "estimators_",
    "MultiOutputRegressor": "estimators_",
    "OneVsRestClassifier": "estimators_",
    "StackingClassifier": "estimators_",
    "StackingRegressor": "estimators_",
    "VotingClassifier": "estimators_",
    "VotingRegressor": "estimators_",
}


@dataclass
class ColumnUse:
    """What an estimator's steps show about one column that they read."""

    # The identities of those steps. A column that none reads is dropped.
    readers: list[int] = field(default_factory=list)
    # Values that it had in training: all its categories, or else one that shows its type.
    values: list[Any] = field(default_factory=list)
    # Whether its missing values were None in training, which scikit-learn tells from NaN.
    none_is_missing: bool = False
    # Whether an encoder got it as objects, as booleans with gaps are, and so takes nothing else.
    objects: bool = False
    # Whether a booster reads it, which takes text only with the dtype category.
    boosted: bool = False


class Columns:
    """The `uses` of an estimator's columns, and the `categories` of the boosters within it."""

    def __init__(self, model: Any, names: Sequence[str], config: VersionConfig) -> None:
        self._config = config
        self.uses = {name: ColumnUse() for name in names}
        self.categories = categories.Categories()
        self._read(model, self._follow(model, names))

    def _follow(self, step: Any, sources: Sources) -> Sources:
        """Record what the step does with its columns, and return the sources of its output."""
        step = getattr(step, "best_estimator_", step)
        if not any(sources) or (isinstance(step, str) and step == "drop"):
            return []
        if step is None or isinstance(step, str) or _is_identity(step):
            return sources
        if isinstance(step, Pipeline):
            for _, inner in step.steps:
                sources = self._follow(inner, sources)
            return sources
        if isinstance(step, ColumnTransformer) and hasattr(step, "_transformer_to_input_indices"):
            return self._follow_parts(step, sources)
        if inners := _wrapped(step):
            for inner in inners:
                self._read(inner, self._follow(inner, sources))
            return []
        self._learn(step, sources)
        self._read(step, sources)
        if isinstance(step, SimpleImputer):
            # It drops the columns that had no value at all.
            return [s for s, fill in zip(sources, step.statistics_, strict=False) if fill == fill]
        return []

    def _follow_parts(self, step: Any, sources: Sources) -> Sources:
        output: list[str | None] = []
        for name, inner, _ in step.transformers_:
            chosen = step._transformer_to_input_indices[name]
            passed = self._follow(inner, [sources[p] if p < len(sources) else None for p in chosen])
            span = step.output_indices_[name]
            output += [*passed, *[None] * (span.stop - span.start - len(passed))]
        return output

    def _read(self, step: Any, sources: Sources) -> None:
        for name in filter(None, sources):
            self.uses[name].readers.append(id(step))

    def _learn(self, step: Any, sources: Sources) -> None:
        uses = [self.uses[name] if name else ColumnUse() for name in sources]
        if hasattr(step, "build_analyzer"):
            for use in uses:
                use.values = ["hello", "good day"]
        elif isinstance(step, SimpleImputer):
            for use, fill in zip(uses, step.statistics_, strict=False):
                use.values = use.values or ([fill] if isinstance(fill, str) else [])
                use.none_is_missing |= step.missing_values is None
        elif isinstance(getattr(step, "categories_", None), list):
            for use, seen in zip(uses, step.categories_, strict=False):
                use.values = values = seen.tolist()
                use.objects |= seen.dtype == object and not use.readers
                has_nan = any(value != value for value in values)
                use.none_is_missing |= None in values and not (has_nan or use.readers)
        elif found := self._of_booster(step, sources):
            self.categories.update(found)
            for name, use in zip(sources, uses, strict=True):
                use.values, use.boosted = list(found.values.get(name or "", use.values)), True

    def _of_booster(self, step: Any, sources: Sources) -> categories.Categories | None:
        if hasattr(step, "get_booster"):
            return categories.of_xgboost(step.get_booster(), sources, self._config)
        if hasattr(booster := getattr(step, "booster_", step), "pandas_categorical"):
            return categories.of_lightgbm(booster, sources, self._config)
        return None


def first_reader(model: Any) -> Any:
    """Return an estimator within this one that gets its columns unchanged, or None."""
    if isinstance(model, Pipeline):
        return next((s for _, s in model.steps if s is not None and not isinstance(s, str)), None)
    return getattr(model, "best_estimator_", next(iter(_wrapped(model)), None))


def _is_identity(step: Any) -> bool:
    return isinstance(step, FunctionTransformer) and step.func is None


def _wrapped(step: Any) -> list[Any]:
    if isinstance(step, FeatureUnion):
        return [inner for _, inner in step.transformer_list]
    # Such a stack also hands the columns themselves to its last estimator.
    own = [object()] if getattr(step, "passthrough", False) is True else []
    attribute = _WRAPPERS.get(type(step).__name__, "")
    # Before 1.2, `estimator` was `base_estimator`.
    inner = getattr(step, attribute, getattr(step, f"base_{attribute}", None))
    return [] if inner is None else [*(inner if isinstance(inner, list) else [inner]), *own]
