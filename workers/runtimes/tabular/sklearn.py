"""Runs scikit-learn estimators and whole pipelines, on the CPU."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from batchline.core.config.version_config import Example
from batchline.core.data.tensors import DTYPES, TEXTS, Array, Datatype, Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.versions import Version
from workers.runtimes.base import ArtifactTensor, BuiltIn, Description, Reference
from workers.runtimes.tabular import features
from workers.runtimes.tabular.releases import check_file
from workers.runtimes.tabular.sklearn_columns import Columns, first_reader
from workers.runtimes.tabular.sklearn_files import holds_own_code, read_estimator
from workers.runtimes.tabular.sklearn_release import same_release

# The most columns of one step that are each tried with a missing value, if together they fail.
_MOST_TRIED_ALONE = 100


class SklearnRuntime(BuiltIn):
    """Runs a fitted estimator, giving it each column in the form that it had in training."""

    def load(self, path: Path, device: str) -> None:
        check_file(path / self.model)
        with same_release():
            model = self._model = read_estimator(path / self.model, self.trusted)
        self._fitted_names, width = _fitted_columns(model)
        self._declared = {spec.model_name: spec.datatype for spec in self.config.signature.inputs}
        # A vectorizer takes one text an item, and counts no features.
        self._text = next(iter(self._declared), "x")
        self._takes_text = hasattr(_first_step(model), "build_analyzer")
        width = 1 if self._takes_text else width
        chosen = features.choose_features(self._fitted_names, width, self.config)
        columns = Columns(model, chosen.names, self.config)
        self._uses = columns.uses
        self._features = chosen.with_categories(columns.categories, self.config)
        self._wanted = {spec.model_name for spec in self.config.signature.outputs}

    def describe(self) -> Description:
        self._features.check_declared(self.config)
        examples: tuple[Example, ...] = ()
        if self._takes_text:
            inputs: Sequence[ArtifactTensor] = [ArtifactTensor(self._text, "STRING", (-1,))]
            trial: Tensors = {self._text: np.array(["hello"], object)}
        elif row := self._features.row:
            trial = {row: np.ones((1, max(self._features.width, 1)))}
            nullable = self._takes({row: trial[row] * np.nan})
            inputs = [replace(tensor, nullable=nullable) for tensor in self._features.describe()]
        else:
            inputs = [self._column(name) for name in self._features.names]
            examples, trial = self._find_row(inputs)
            gaps = self._may_be_missing(trial)
            inputs = [replace(tensor, nullable=tensor.name in gaps) for tensor in inputs]
        own_code = holds_own_code(self._model)
        return Description(
            tuple(inputs), self._outputs(trial), examples=examples, own_code=own_code
        )

    def predict(self, inputs: Tensors) -> Tensors:
        model, data = self._model, self._data(inputs)
        methods = self._methods()
        wanted = [name for name in methods if name in self._wanted] or list(methods)
        if len(wanted) > 1 and type(model) is Pipeline and len(model) > 1:
            # Both outputs share one pass through the transformers, which is most of the time.
            model, data = model[-1], model[:-1].transform(data)
        return {name: _dense(getattr(model, methods[name])(data)) for name in wanted}

    def gives_probabilities(self, output: str) -> bool:
        return output == "probabilities"

    def reference(self, version: Version, path: Path) -> Reference | None:
        def answer(inputs: Tensors) -> Tensors:
            wanted = {spec.model_name for spec in version.signature.outputs}
            return {
                name: _dense(getattr(self._model, method)(self._data(inputs)))
                for name, method in self._methods().items()
                if name in wanted
            }

        return features.reference(type(self._model).__name__, version, answer)

    def _methods(self) -> dict[str, str]:
        """Return each output's name, with the estimator's method that gives it."""
        model = self._model
        if not hasattr(model, "predict"):
            return {"transformed": "transform"}
        # With several targets, the classes are a list for each.
        if not isinstance(getattr(model, "classes_", None), np.ndarray):
            return {"prediction": "predict"}
        likely = {"probabilities": "predict_proba"} if hasattr(model, "predict_proba") else {}
        return {"label": "predict"} | likely

    def _data(self, inputs: Tensors) -> Any:
        if self._takes_text:
            return inputs[self._text]
        if row := self._features.row:
            # LightGBM's own Booster takes codes in an array, and only values in a DataFrame.
            named = [] if hasattr(self._model, "pandas_categorical") else self._fitted_names
            return _pandas().DataFrame(inputs[row], columns=named) if named else inputs[row]
        self._features.check_rivals(inputs)
        rows = features.count_rows(inputs)
        names = self._features.names
        cells = (self._cells(name, inputs.get(name), rows) for name in names)
        frame = _pandas().DataFrame(dict(zip(self._fitted_names or names, cells, strict=True)))
        return frame if self._fitted_names else frame.to_numpy()

    def _cells(self, name: str, values: Array | None, rows: int) -> Any:
        """Return one column in the form that it had in training. `values` is None if missing."""
        use = self._uses[name]
        if values is None:
            text = self._declared.get(name) in TEXTS or any(isinstance(v, str) for v in use.values)
            gap = None if use.none_is_missing else np.nan
            values = np.full(rows, gap, object if text or gap is None else float)
        if use.objects:
            values = values.astype(object, copy=False)
        if (known := self._features.categories.values.get(name)) is not None:
            codes = np.nan_to_num(self._features.codes(name, values), nan=-1).astype(int)
            return _pandas().Categorical.from_codes(codes, known)
        return _pandas().Categorical(values) if use.boosted and values.dtype == object else values

    def _outputs(self, trial: Tensors) -> tuple[ArtifactTensor, ...]:
        """Describe the outputs. Inspection infers what is left open here from a later trial."""
        if "label" not in (methods := self._methods()):
            return tuple(map(ArtifactTensor, methods))
        classes = tuple(self._model.classes_.tolist())
        label = features.column("label", features.datatype_of_values(classes))
        label = replace(label, classes=classes, booleans=False)
        if label.datatype == "INT64":
            # Classes that count from 0 may stand for several labels an item.
            given = self._model.predict(self._data(trial)) if self._takes(trial) else None
            label = replace(label, shape=None if given is None else (-1, *given.shape[1:]))
        shape = (-1, len(classes))
        probabilities = ArtifactTensor(
            "probabilities", "FP64", shape, also=("FP32",), classes=classes
        )
        return (label, probabilities)[: len(methods)]

    def _column(self, name: str) -> ArtifactTensor:
        """Describe one column's input.

        A fitted model keeps no datatypes, so they come from its steps, the config or an example.
        """
        use = self._uses[name]
        if not use.readers:
            datatype = self._declared.get(name, "STRING")
            return ArtifactTensor(name, datatype, (-1,), ignored=True)
        datatype = "FP64"
        shown = [row.get(name) for row in self._example_rows()]
        if use.values:
            datatype = features.datatype_of_values(use.values)
        elif name in self._declared:
            datatype = self._declared[name]
        elif any(isinstance(value, str) and value != "NaN" for value in shown):
            datatype = "STRING"
        elif any(isinstance(value, bool) for value in shown):
            datatype = "BOOL"
        return features.column(name, datatype, use.values)

    def _example_rows(self) -> list[dict[str, Any]]:
        in_model = {spec.name: spec.model_name for spec in self.config.signature.inputs}
        return [
            {in_model.get(name, name): value for name, value in example.inputs.items()}
            for example in self.config.examples
            if features.is_raw(self.config)
        ]

    def _find_row(self, inputs: Sequence[ArtifactTensor]) -> tuple[tuple[Example, ...], Tensors]:
        """Return the dummy examples if the model takes them, and one row that it takes, if any."""
        dummies = features.dummy_rows(inputs, {n: use.values for n, use in self._uses.items()})
        datatypes = {t.name: t.datatype or "FP64" for t in inputs if not t.ignored}
        try:
            for example in dummies:
                self.predict(trial := _as_batch(example.inputs, datatypes))
        except Exception as error:
            if not (self._declared or self.config.examples or self.config.translator):
                raise InvalidConfig(
                    "the model does not say what its columns hold, and rejected a made-up row "
                    f"({type(error).__name__}: {str(error)[:300]}); give an example",
                    "examples",
                ) from error
        else:
            return dummies, trial
        for row in self._example_rows():
            with suppress(Exception):
                self.predict(trial := _as_batch(row, datatypes))
                return (), trial
        return (), {}

    def _may_be_missing(self, trial: Tensors) -> set[str]:
        """Return the columns without which the model still answers the row `trial`."""

        def answers_without(*names: str) -> bool:
            return self._takes({name: trial[name] for name in trial.keys() - names})

        by_readers: dict[tuple[int, ...], list[str]] = {}
        for name, use in self._uses.items():
            if use.readers:
                by_readers.setdefault(tuple(use.readers), []).append(name)
        found: set[str] = set()
        for names in by_readers.values():
            if answers_without(*names):
                found.update(names)
            elif len(names) <= _MOST_TRIED_ALONE:
                found.update(filter(answers_without, names))
        return found

    def _takes(self, inputs: Tensors) -> bool:
        try:
            self.predict(inputs)
        except Exception:
            return False
        return True


def _pandas() -> Any:
    """Import pandas, which a model that takes rows of numbers does without."""
    return import_module("pandas")


def _fitted_columns(model: Any) -> tuple[list[str], int]:
    """Return the names of the model's columns, if any, and their number, or -1 if unknown."""
    if hasattr(booster := getattr(model, "booster_", model), "pandas_categorical"):
        names = booster.feature_name()
        # These are LightGBM's stand-ins, where it was given no names.
        return [] if names[:1] == ["Column_0"] else names, booster.num_feature()
    names = [str(name) for name in getattr(model, "feature_names_in_", ())]
    width = getattr(model, "n_features_in_", -1)
    # Older releases do not pass on the names of every estimator that they hold.
    if not names and (inner := first_reader(model)) is not None:
        names, inner_width = _fitted_columns(inner)
        width = inner_width if width == -1 else width
    return names, width


def _first_step(model: Any) -> Any:
    while isinstance(model := getattr(model, "best_estimator_", model), Pipeline):
        model = model[0]
    return model


def _as_batch(row: Mapping[str, Any], datatypes: Mapping[str, Datatype]) -> Tensors:
    given = [name for name in datatypes if row.get(name) is not None]
    return {name: np.array([row[name]], DTYPES[datatypes[name]]) for name in given}


def _dense(result: Any) -> Array:
    return np.asarray(result.toarray() if hasattr(result, "toarray") else result)


RUNTIME = SklearnRuntime
