"""scikit-learn estimators and whole pipelines, over named columns. They run on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from sklearn.pipeline import Pipeline

from batchline.core.config import RAW, Example
from batchline.core.errors import InvalidConfig
from batchline.core.tensors import Array, Datatype, Tensors
from batchline.core.values import to_array
from workers.runtimes import features
from workers.runtimes.base import BuiltIn, Description, Tensor
from workers.runtimes.sklearn_files import read_estimator


class SklearnRuntime(BuiltIn):
    def load(self, path: Path, device: str) -> None:
        model, self._notes = read_estimator(path / self.model, self.trusted)
        if not (hasattr(model, "predict") or hasattr(model, "transform")):
            problem = f"it holds a {type(model).__name__}, which has no predict or transform"
            raise InvalidConfig(problem, self.model)
        self._model = model
        self._fitted_names = [str(name) for name in getattr(model, "feature_names_in_", ())]
        if self._fitted_names[:1] == ["Column_0"]:
            # LightGBM's stand-ins, where it was given no names.
            self._fitted_names = []
        width = getattr(model, "n_features_in_", -1)
        self._declared = {spec.model_name: spec.datatype for spec in self.config.signature.inputs}
        # A vectorizer takes one text an item, and counts no features.
        self._text = next(iter(self._declared), "x")
        self._takes_text = hasattr(_first_step(model), "build_analyzer")
        width = 1 if self._takes_text else width
        self._features = features.choose_features(self._fitted_names, width, self.config)
        self._categories = dict(_categories(model, self._features.names))
        self._wanted = {spec.model_name for spec in self.config.signature.outputs}

    def describe(self) -> Description:
        inputs = self._features.describe()
        examples: tuple[Example, ...] = ()
        if self._takes_text:
            inputs = (Tensor(self._text, "STRING", (-1,)),)
        elif self._features.names:
            inputs = tuple(self._column(name) for name in self._features.names)
            if not (self.config.examples or self.config.translator):
                examples = self._tried(features.made_up_rows(inputs, self._categories), inputs)
        notes = self._notes
        if "probabilities" in (outputs := self._outputs()):
            classes = ", ".join(map(str, self._model.classes_[:100]))
            notes += (f"The columns of probabilities are the classes {classes}.",)
        return Description(inputs, tuple(outputs.values()), examples=examples, notes=notes)

    def predict(self, inputs: Tensors) -> Tensors:
        model, data = self._model, self._data(inputs)
        methods = self._methods()
        wanted = [name for name in methods if name in self._wanted] or list(methods)
        if len(wanted) > 1 and type(model) is Pipeline and len(model) > 1:
            # Both outputs share one pass through the transformers, which is most of the time.
            model, data = model[-1], model[:-1].transform(data)
        return {name: _dense(getattr(model, methods[name])(data)) for name in wanted}

    def _methods(self) -> dict[str, str]:
        """Each output's name, and the method that gives it."""
        model = self._model
        if not hasattr(model, "predict"):
            return {"transformed": "transform"}
        # With several targets, the classes are a list for each.
        if not isinstance(getattr(model, "classes_", None), np.ndarray):
            return {"prediction": "predict"}
        likely = {"probabilities": "predict_proba"} if hasattr(model, "predict_proba") else {}
        return {"label": "predict"} | likely

    def _outputs(self) -> dict[str, Tensor]:
        """What is left open here is inferred from a trial."""
        outputs = {name: Tensor(name) for name in self._methods()}
        if "label" in outputs:
            classes = self._model.classes_.tolist()
            label = features.column("label", features.datatype_of_values(classes))
            # Classes that count from 0 may stand for several labels an item.
            outputs["label"] = replace(label, shape=None) if label.datatype == "INT64" else label
        if "probabilities" in outputs:
            outputs["probabilities"] = Tensor(
                "probabilities", "FP64", (-1, len(classes)), also=("FP32",)
            )
        return outputs

    def _data(self, inputs: Tensors) -> Any:
        names = self._features.names
        if self._takes_text:
            return inputs[self._text]
        if not names:
            matrix = inputs[self._features.row]
            return (
                pandas.DataFrame(matrix, columns=self._fitted_names)
                if self._fitted_names
                else matrix
            )
        rows = features.count_rows(inputs)
        frame = pandas.DataFrame(
            {name: inputs[name] if name in inputs else self._missing(name, rows) for name in names}
        )
        if not self._fitted_names:
            return frame.to_numpy()
        if type(_first_step(self._model)).__module__.startswith(("lightgbm", "xgboost")):
            # These take text only as categories, which they match with those that they learned.
            texts = frame.select_dtypes(exclude=["number", "bool"]).columns
            frame = frame.astype(dict.fromkeys([*texts, *self._categories], "category"))
        return frame

    def _missing(self, name: str, rows: int) -> Array:
        return np.full(rows, np.nan, object if self._declared.get(name) == "STRING" else float)

    def _column(self, name: str) -> Tensor:
        """A fitted model keeps no datatypes, so the config, an encoder or an example tells."""
        datatype: Datatype = "FP64"
        raw = (self.config.translator or RAW).name == RAW.name
        shown = [example.inputs.get(name) for example in self.config.examples if raw]
        if name in self._categories:
            datatype = features.datatype_of_values(self._categories[name])
        elif name in self._declared:
            datatype = self._declared[name]
        elif any(isinstance(value, str) and value != "NaN" for value in shown):
            datatype = "STRING"
        elif any(isinstance(value, bool) for value in shown):
            datatype = "BOOL"
        return features.column(name, datatype)

    def _tried(self, rows: tuple[Example, ...], inputs: Sequence[Tensor]) -> tuple[Example, ...]:
        """The made-up rows, if the model takes them. If not, guessed datatypes are wrong."""
        columns = {
            tensor.name: to_array([row.inputs[tensor.name] for row in rows], tensor.datatype or "")
            for tensor in inputs
        }
        try:
            self.predict(columns)
        except Exception as error:
            if self._declared:
                return ()
            raise InvalidConfig(
                "the model does not say what its columns hold, and rejected a made-up row "
                f"({type(error).__name__}: {str(error)[:300]}); give an example",
                "examples",
            ) from error
        return rows


def _first_step(model: Any) -> Any:
    while isinstance(model := getattr(model, "best_estimator_", model), Pipeline):
        model = model[0]
    return model


def _categories(step: Any, names: Sequence[str]) -> Iterator[tuple[str, Sequence[Any]]]:
    """The values that encoders have seen in the columns `names`, as far as that can be traced."""
    step = getattr(step, "best_estimator_", step)
    if isinstance(step, Pipeline):
        for _, inner in step.steps:
            yield from _categories(inner, names)
            # Only an imputer passes its columns on as they are.
            if not hasattr(inner, "statistics_"):
                break
    elif hasattr(step, "transformers_"):
        for _, inner, chosen in step.transformers_:
            own = (
                [chosen]
                if isinstance(chosen, str)
                else getattr(_first_step(inner), "feature_names_in_", ())
            )
            yield from _categories(inner, list(own))
    elif hasattr(step, "build_analyzer"):
        yield from ((name, ["hello", "good day"]) for name in names)
    elif hasattr(step, "booster_"):
        positions = step.booster_.params.get("categorical_column", ())
        if names and len(positions) == len(lists := step.booster_.pandas_categorical or ()):
            yield from zip((names[position] for position in positions), lists, strict=True)
    elif len(lists := getattr(step, "categories_", ())) == len(names):
        yield from zip(names, (values.tolist() for values in lists), strict=True)


def _dense(result: Any) -> Array:
    return np.asarray(result.toarray() if hasattr(result, "toarray") else result)


RUNTIME = SklearnRuntime
