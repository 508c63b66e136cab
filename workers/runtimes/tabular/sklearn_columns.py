"""Follows each column through a fitted estimator, to learn what it holds and whether it is used."""

import datetime
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from batchline.core.config.version_config import VersionConfig
from batchline.core.data.values import to_array
from batchline.core.errors import InvalidConfig
from workers.runtimes.tabular import categories
from workers.runtimes.tabular.features import datatype_of_values
from workers.runtimes.tabular.guesses import Guess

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
# Where scalers and imputers keep a value from within each column's range.
_MIDDLES = ("mean_", "center_", "statistics_", "data_max_", "max_abs_")
# By the class of an encoder's categories, the dtype of a column that callers send as text.
_DTYPES = {
    "Interval": "interval",
    "Period": "period",
    "Timedelta": "timedelta64[ns]",
    "time": "time",
}


@dataclass
class ColumnUse:
    """What an estimator's steps show about one column that they read."""

    # The identities of those steps. A column that none reads is dropped.
    readers: list[int] = field(default_factory=list)
    # Values that it had in training: all its categories, or else some that show its type.
    values: list[Any] = field(default_factory=list)
    # Numbers of the size that it had, where a step recorded any.
    typical: tuple[float, ...] = ()
    # Whether code reads it that may take anything, such as its owner's.
    opaque: bool = False
    # Whether its missing values were None in training, which scikit-learn tells from NaN.
    none_is_missing: bool = False
    # Whether an encoder got it as objects, as booleans with gaps are, and so takes nothing else.
    objects: bool = False
    # Whether a booster reads it, which takes text only with the dtype category.
    boosted: bool = False
    # What the steps after such code recorded of a column with the same name.
    hint: "ColumnUse | None" = None

    @property
    def is_open(self) -> bool:
        """Whether nothing shows what the column holds."""
        return self.opaque and not self.values

    def guesses(self) -> list[Guess]:
        """Return what the steps recorded of the column, as a caller would send it."""
        present = [v for v in self.values if v is not None and v == v]
        if not present:
            return [Guess("FP64", self.typical or (1, 2))] if self.typical or self.values else []
        first, ends = present[0], (present[0], present[-1])[: len(present)]
        kind = type(first).__name__
        if isinstance(first, datetime.date | np.datetime64):
            dtype = "date" if kind == "date" else "datetime64"
            zone = getattr(first, "tzinfo", None)
            texts = tuple(to_array(ends, "DATETIME"))
            return [Guess("DATETIME", texts, dtype, zone and str(zone).replace("UTC+", "+"))]
        if kind in _DTYPES:
            dtype = f"period[{first.freqstr}]" if kind == "Period" else _DTYPES[kind]
            return [Guess("STRING", tuple(map(str, ends)), dtype)]
        plain = tuple(value.item() if isinstance(value, np.generic) else value for value in ends)
        datatype = datatype_of_values(present)
        return [Guess(datatype, tuple(map(str, plain)) if datatype == "STRING" else plain)]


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
            for position, (_, inner) in enumerate(step.steps):
                if not any(sources):
                    self._take_hints(step[position:])
                sources = self._follow(inner, sources)
            return sources
        if isinstance(step, ColumnTransformer) and hasattr(step, "_transformer_to_input_indices"):
            return self._follow_parts(step, sources)
        if inners := _wrapped(step):
            for inner in inners:
                self._read(inner, self._follow(inner, sources))
            return []
        self._learn(step, sources)
        self._learn_sizes(step, sources)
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

    def _take_hints(self, rest: Any) -> None:
        open_names = [name for name, use in self.uses.items() if use.opaque and not use.hint]
        with suppress(InvalidConfig):
            names = fitted_columns(rest)[0] if open_names else []
            later = Columns(rest, names, VersionConfig())
            for name in open_names:
                # As `pandas.get_dummies` and a DictVectorizer name their columns.
                starts = (f"{name}_", f"{name}=")
                dummies = [n[len(name) + 1 :] for n in names if n.startswith(starts)]
                use = later.uses.get(name) or ColumnUse(values=dummies)
                self.uses[name].hint = use if use.guesses() else use.hint

    def _learn_sizes(self, step: Any, sources: Sources) -> None:
        middles = next((getattr(step, name) for name in _MIDDLES if hasattr(step, name)), None)
        if isinstance(middles, np.ndarray) and middles.dtype.kind == "f" and middles.ndim == 1:
            for name, middle in zip(sources, middles.tolist(), strict=False):
                if name and middle == middle and not self.uses[name].typical:
                    # Rounded, since these values are shown as an example.
                    self.uses[name].typical = float(f"{middle:.2g}"), float(f"{middle * 0.8:.2g}")

    def _read(self, step: Any, sources: Sources) -> None:
        for name in filter(None, sources):
            self.uses[name].readers.append(id(step))

    def _learn(self, step: Any, sources: Sources) -> None:
        uses = [self.uses[name] if name else ColumnUse() for name in sources]
        for use in uses:
            use.opaque |= is_opaque(step)
        if hasattr(step, "build_analyzer"):
            for use in uses:
                use.values = ["hello", "good day"]
        elif isinstance(step, DictVectorizer):
            for feature in step.feature_names_:
                name, is_text, value = feature.partition(step.separator)
                if is_text and name in sources:
                    self.uses[name].values.append(value)
        elif isinstance(step, SimpleImputer):
            for use, fill in zip(uses, step.statistics_, strict=False):
                use.values = use.values or ([fill] if isinstance(fill, str) else [])
                use.none_is_missing |= step.missing_values is None
        elif isinstance(getattr(step, "categories_", None), list):
            for use, seen in zip(uses, step.categories_, strict=False):
                use.values = values = list(seen) if seen.dtype.kind == "M" else seen.tolist()
                use.objects |= seen.dtype == object and not use.readers
                has_nan = any(value != value for value in values)
                use.none_is_missing |= any(value is None for value in values) and not has_nan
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


def fitted_columns(model: Any) -> tuple[list[str], int]:
    """Return the names of the model's columns, if any, and their number, or -1 if unknown."""
    if hasattr(booster := getattr(model, "booster_", model), "pandas_categorical"):
        names = booster.feature_name()
        # These are LightGBM's stand-ins, where it was given no names.
        return [] if names[:1] == ["Column_0"] else names, booster.num_feature()
    if isinstance(model, DictVectorizer):
        keys = {feature.partition(model.separator)[0]: None for feature in model.feature_names_}
        return list(keys), len(keys)
    names = [str(name) for name in getattr(model, "feature_names_in_", ())]
    width = getattr(model, "n_features_in_", -1)
    # Older releases do not pass on the names of every estimator that they hold.
    if not names and (inner := _first_reader(model)) is not None:
        names, inner_width = fitted_columns(inner)
        width = inner_width if width == -1 else width
    return names, width


def first_step(model: Any) -> Any:
    """Return the innermost estimator that gets this one's input unchanged."""
    return model if (inner := _first_reader(model)) is None else first_step(inner)


def is_opaque(step: Any) -> bool:
    """Return whether a step may take more than numbers, and does not record what."""
    if isinstance(getattr(step, "estimator", None), Pipeline):
        return True
    if isinstance(step, FunctionTransformer):
        return not (step.validate or isinstance(step.func, np.ufunc))
    return type(step).__module__.partition(".")[0] not in ("sklearn", "xgboost", "lightgbm")


def _first_reader(model: Any) -> Any:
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
