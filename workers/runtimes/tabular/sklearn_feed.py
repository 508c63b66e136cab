"""Gives a fitted estimator its input in the form of training: texts, an array, a frame or dicts."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace
from sklearn.pipeline import Pipeline

from batchline.core.config.version_config import VersionConfig
from batchline.core.data.checks import listed
from batchline.core.data.estimators import call_estimator, estimator_methods
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import TEXTS, Tensors
from batchline.core.errors import InvalidInput
from workers.runtimes.tabular import features, guesses
from workers.runtimes.tabular.sklearn_columns import Columns, first_step, fitted_columns, is_opaque

T = TypeVar("T")


class Feed:
    """Turns batches of a version's inputs into what its estimator takes.

    `text` names the one input if that is a text. Otherwise `features` says what the inputs are, and
    `uses` what the estimator does with each column.
    """

    def __init__(self, model: Any, config: VersionConfig) -> None:
        self._model, declared = model, config.signature.inputs
        names, width = fitted_columns(model)
        self.fitted_names, first = tuple(names), first_step(model)
        self._takes_dicts = type(first).__name__ == "DictVectorizer"
        self._takes_polars = bool(config.runtime_options.get("polars"))
        self.text = ""
        # A vectorizer takes one text an item, and counts no features.
        if hasattr(first, "build_analyzer") or (width == -1 and self._takes_texts(declared)):
            self.text, width = declared[0].model_name if declared else "x", 1
        chosen = features.choose_features(names, width, config)
        columns = Columns(model, chosen.names, config)
        if not (chosen.names or self.text):
            # An array of objects, or a frame whose columns are numbered, may have held text.
            numbered = tuple(map(str, range(width)))
            with suppress(Exception):
                columns = Columns(model, numbered, config)
            held = {guess.datatype for use in columns.uses.values() for guess in use.guesses()}
            if held & TEXTS and not declared and features.is_raw(config):
                chosen = features.choose_features(numbered, width, config)
        self.uses = columns.uses
        self.opaque = is_opaque(first) or any(use.opaque for use in self.uses.values())
        found = columns.categories if chosen.names else chosen.categories
        self.features = chosen.with_categories(found, config)
        # Whether it gets a frame or an array. Where its owner's code hides which, each is tried.
        self._as_frame = [bool(names) or any(spec.dtype for spec in declared)]
        if self._as_frame == [False] and is_opaque(first):
            self._as_frame.append(True)
        self.set_inputs(declared)

    def set_inputs(self, specs: Iterable[TensorSpec]) -> None:
        """Take these inputs from now on."""
        if not (self.text or self.features.row):
            # A model that takes rows of numbers does without pandas.
            from workers.runtimes.tabular.frames import Frames

            self._frames = Frames(self._trained(s) for s in specs if s.model_name in self.uses)

    def trained_inputs(self) -> dict[str, TensorSpec]:
        """Return the input of each column, with what the estimator shows of its dtype."""
        return {} if self.text or self.features.row else self._frames.specs

    def run(self, call: Callable[[Any], Tensors], inputs: Tensors) -> Tensors:
        """Return what `call` gives for the estimator's input."""
        if self.text:
            return call(self._texts(inputs[self.text]))
        if row := self.features.row:
            # LightGBM's own Booster takes codes in an array, and only values in a DataFrame.
            named = () if hasattr(self._model, "pandas_categorical") else self.fitted_names
            return call(_pandas().DataFrame(inputs[row], columns=named) if named else inputs[row])
        self.features.check_categories(inputs)
        return dict(self._frames.in_groups(lambda part: self._run(call, part), inputs))

    def trace(self, inputs: Tensors) -> list[Any]:
        """Return what a pipeline's last step gets for a batch of columns, and what it gives.

        A column that the batch lacks is left out if the estimator's own code reads it.
        """
        names = [n for n in self.features.names if n in inputs or not self.uses[n].opaque]
        self.features.check_categories(inputs)
        return self._call(self._trace, self._frame(inputs, names))

    def _run(self, call: Callable[[Any], Tensors], inputs: Tensors) -> Tensors:
        names = self.features.names
        frame = self._frame(inputs, names)
        for name in self._frames.new_categories(frame, names):
            if self.uses[name].opaque and self._reads_codes(frame, names.index(name)):
                known = self._frames.specs[name].categories
                problem = "the model reads the codes of categories, which the signature must list"
                raise InvalidInput(
                    f"unknown category; expected {listed(known)}" if known else problem, name
                )
        return self._call(call, frame)

    def _frame(self, inputs: Tensors, names: Any) -> Any:
        fitted = dict(zip(self.features.names, self.fitted_names, strict=False))
        numbered = not fitted and all(name.lstrip("-").isdecimal() for name in names)
        labels = [int(name) if numbered else fitted.get(name, name) for name in names]
        return self._frames.frame(inputs, names, labels)

    def _call(self, call: Callable[[Any], T], frame: Any) -> T:
        if self._takes_polars:
            return call(_as_polars(frame))
        if self._takes_dicts:
            return call(frame.to_dict("records"))
        if len(self._as_frame) > 1:
            with suppress(Exception):
                result = call(frame.to_numpy(copy=True))
                self._as_frame = [False]
                return result
        result = call(frame if self._as_frame[-1] else frame.to_numpy())
        self._as_frame = self._as_frame[-1:]
        return result

    def _trace(self, data: Any) -> list[Any]:
        model, seen = self._model, []
        if isinstance(model, Pipeline) and len(model) > 1:
            model, data = model[-1], prepared(model, data)
            seen.append(data)
        return [*seen, call_estimator(model, [*estimator_methods(model).values()][-1], data)]

    def _reads_codes(self, frame: Any, position: int) -> bool:
        """Return whether the answers depend on the codes of a column's categories.

        A category that training did not have has no code, and then no right answer.
        """
        label, other = frame.columns[position], frame.copy()
        categories = frame[label].cat.categories
        with suppress(Exception):
            # A column that lists only its one value needs another, for that one to move.
            spare = categories.map(lambda value: value * 2 or 1)[: len(categories) == 1]
            other[label] = frame[label].cat.set_categories(categories.append(spare)[::-1])
            traces = [self._call(self._trace, each) for each in (frame.copy(), other)]
            return not guesses.same(*traces)
        return True

    def _trained(self, spec: TensorSpec) -> TensorSpec:
        """Add what the estimator's steps show of a column's dtype."""
        use = self.uses[spec.model_name]
        if (known := self.features.categories.values.get(spec.model_name)) is not None:
            values = tuple(known.tolist() if isinstance(known, np.ndarray) else known)
            own = known.dtype.name if isinstance(known, np.ndarray) else spec.categories_dtype
            with suppress(ValueError):
                return replace(spec, dtype="category", categories=values, categories_dtype=own)
        if spec.dtype or spec.categories:
            return spec
        if use.boosted and spec.datatype == "STRING":
            return replace(spec, dtype="category")
        objects = (use.objects or use.none_is_missing) and spec.datatype not in TEXTS
        none = spec.none_is_missing or use.none_is_missing
        return replace(spec, dtype="object" if objects else None, none_is_missing=none)

    def _takes_texts(self, declared: tuple[TensorSpec, ...]) -> bool:
        if [(spec.datatype, spec.shape) for spec in declared] not in ([], [("STRING", ())]):
            return False
        with suppress(Exception):
            given = self._trace(self._texts(np.array(guesses.TEXT.values, object)))[-1]
            # A transformer that hands texts back would hand anything back.
            return len(given) == 2 and (given.dtype != object or hasattr(self._model, "predict"))
        return False

    def _texts(self, texts: Any) -> Any:
        """Return a batch's texts, as a Series for code that may call its methods."""
        texts = np.where(np.ma.getmaskarray(texts), np.nan, np.ma.getdata(texts))
        return _pandas().Series(texts) if is_opaque(first_step(self._model)) else texts


def prepared(pipeline: Any, data: Any) -> Any:
    """Return the data as it reaches a pipeline's last step.

    `pipeline[:-1]` would count as not fitted if it ended in a step that learns nothing.
    """
    for _, step in pipeline.steps[:-1]:
        if step is not None and step != "passthrough":
            data = step.transform(data)
    return data


def _as_polars(frame: Any) -> Any:
    polars = import_module("polars")
    ordered = {name: d for name, d in frame.dtypes.items() if getattr(d, "ordered", False)}
    enums = {name: polars.Enum(dtype.categories.tolist()) for name, dtype in ordered.items()}
    return polars.from_pandas(frame).cast(dict.fromkeys(enums, polars.String)).cast(enums)


def _pandas() -> Any:
    return import_module("pandas")
