"""Runs scikit-learn estimators and whole pipelines, on the CPU."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier, VotingClassifier
from sklearn.pipeline import Pipeline

from batchline.core.config.version_config import Example
from batchline.core.data.checks import listed
from batchline.core.data.estimators import call_estimator, estimator_methods
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.versions import Version
from workers.runtimes.base import ArtifactTensor, Description, Reference
from workers.runtimes.contributions import Explaining
from workers.runtimes.tabular import features, guesses
from workers.runtimes.tabular.converted.shortcut import Convertible
from workers.runtimes.tabular.guesses import Guess, Row, RowSearch
from workers.runtimes.tabular.releases import check_file
from workers.runtimes.tabular.sklearn_contributions import columns_of, contributions_of
from workers.runtimes.tabular.sklearn_feed import Feed, prepared
from workers.runtimes.tabular.sklearn_files import holds_own_code, read_estimator
from workers.runtimes.tabular.sklearn_release import same_release

if TYPE_CHECKING:
    from workers.runtimes.tabular.converted.conversion import Conversion

_CURE = "give an example, such as the table that it was trained on"


class SklearnRuntime(Convertible, Explaining):
    """Runs a fitted estimator, giving it each column in the form that it had in training."""

    def load(self, path: Path, device: str) -> None:
        check_file(path / self.model)
        with same_release():
            self.estimator = read_estimator(path / self.model, self.trusted)
        self._methods = estimator_methods(self.estimator)
        self.feed = Feed(self.estimator, self.config)
        self._declared = {spec.model_name: spec for spec in self.config.signature.inputs}
        self._wanted = {spec.model_name: spec for spec in self.config.signature.outputs}
        # A stored version of CatBoost's regressor calls its prediction `label`.
        if "label" in self._wanted and "prediction" in self._methods:
            self._methods = {"label": "predict"}
        self.load_conversion(path, self.estimator, self.answer)

    def describe(self) -> Description:
        feed = self.feed
        feed.features.check_declared(self.config)
        examples: tuple[Example, ...] = ()
        if feed.text:
            inputs: Sequence[ArtifactTensor] = [ArtifactTensor(feed.text, "STRING", (-1,))]
            trial: Tensors = {feed.text: np.array(["hello"], object)}
        elif row := feed.features.row:
            examples, trial = self._find_numbers(row)
            # A row may have gaps if all its columns may, or any one of the first hundred.
            width = trial[row].shape[1]
            gaps = [np.ones(width), *np.eye(min(width, 100), width)]
            nullable = any(self._takes({row: np.where(gap, np.nan, trial[row])}) for gap in gaps)
            inputs = [replace(tensor, nullable=nullable) for tensor in feed.features.describe()]
        else:
            inputs, examples, trial = self._describe_columns()
        own_code = holds_own_code(self.estimator)
        return Description(
            tuple(inputs), self._outputs(trial), examples=examples, own_code=own_code
        )

    def predict_converted(self, conversion: "Conversion", inputs: Tensors) -> Tensors:
        if conversion.takes_frame:
            # A step may write to its data, which the library gets too if a later one fails.
            return self.feed.run(conversion.run, deepcopy(inputs))
        if not self.feed.features.row:
            self.feed.features.check_categories(inputs)
        return conversion.predict(inputs)

    def predict_in_library(self, inputs: Tensors) -> Tensors:
        try:
            return self.feed.run(partial(self.answer, self.estimator), inputs)
        except (TypeError, ValueError) as error:
            features.blame_gaps(error, self.config, inputs)
            raise

    def answer(self, model: Any, data: Any) -> Tensors:
        """Return the outputs of the estimator, or of its last step for the data that reaches it."""
        methods = self._methods
        wanted = [name for name in methods if name in self._wanted] or list(methods)
        if len(wanted) > 1:
            # Both outputs share one pass through the transformers, which is most of the time.
            while _is_chain(model := best_of(model)):
                model, data = model[-1], prepared(model, data)
            if _labels_the_likeliest(model):
                # Its `predict` would only do all the work again.
                shares = model.predict_proba(data)
                return {"label": model.classes_[shares.argmax(axis=1)], "probabilities": shares}
        outputs = {name: call_estimator(model, methods[name], data) for name in wanted}
        # A stored version of CatBoost's classifier has each label in a list of its own.
        if "label" in self._wanted and self._wanted["label"].model_shape == (1,):
            outputs["label"] = outputs["label"].reshape(-1, 1)
        return outputs

    def contributions(self, inputs: Tensors) -> Array:
        return self.feed.run(lambda data: {"": contributions_of(self.estimator, data)}, inputs)[""]

    def contributing_columns(self) -> tuple[str, ...] | None:
        return columns_of(self.estimator, self.feed.features.names)

    def gives_probabilities(self, output: str) -> bool:
        return output == "probabilities"

    def reference(self, version: Version, path: Path) -> Reference | None:
        wanted = {spec.model_name for spec in version.signature.outputs}

        def answer(data: Any) -> Tensors:
            # Each call gets a copy, since the owner's code may change its input.
            return {
                name: call_estimator(self.estimator, method, deepcopy(data))
                for name, method in self._methods.items()
                if name in wanted
            }

        name = type(self.estimator).__name__
        return features.reference(name, version, lambda inputs: self.feed.run(answer, inputs))

    def _outputs(self, trial: Tensors) -> tuple[ArtifactTensor, ...]:
        """Describe the outputs. Inspection infers what is left open here from a later trial."""
        if "label" not in self._methods:
            return tuple(map(ArtifactTensor, self._methods))
        classes = tuple(self.estimator.classes_.tolist())
        label = features.column("label", features.datatype_of_values(classes))
        label = replace(label, classes=classes, booleans=False)
        if label.datatype == "INT64":
            # Classes that count from 0 may stand for several labels an item.
            label = replace(label, shape=None)
            with suppress(Exception):
                given = self.predict(trial)["label"]
                label = replace(label, shape=(-1, *given.shape[1:]))
        shape = (-1, len(classes))
        probabilities = ArtifactTensor(
            "probabilities", "FP64", shape, also=("FP32",), classes=classes
        )
        return (label, probabilities)[: len(self._methods)]

    def _find_numbers(self, name: str) -> tuple[tuple[Example, ...], Tensors]:
        """Return a row of numbers to try, and examples if the model needs other than dummy ones."""
        uses, width = self.feed.uses.values(), self.feed.features.width
        if width == -1:
            # Its first step did not count them, and may have passed them all on.
            width = (
                getattr(self.estimator[-1], "n_features_in_", 1) if _is_chain(self.estimator) else 1
            )
        typical = [(use.guesses() or guesses.NUMBERS)[0].values[0] for use in uses]
        rows = [[number] * width for number in (0.3, 1, 0, 2000)]
        for row in (rows[0], typical, *rows[1:]):
            with suppress(Exception):
                self.predict(trial := {name: np.array([row], np.float64)})
                usual = row is rows[0] and width in (1, self.feed.features.width)
                return () if usual else (Example({name: row}),), trial
        if self.feed.opaque and not self._is_told():
            raise InvalidConfig(
                f"the model does not say what columns it takes; {_CURE}", "examples"
            )
        return (), {name: np.ones((1, width))}

    def _describe_columns(self) -> tuple[list[ArtifactTensor], tuple[Example, ...], Tensors]:
        """Return the inputs, made-up examples if the model takes any, and a row that it takes."""
        uses = self.feed.uses
        used = [name for name, use in uses.items() if use.readers]
        real = self._find_real_row(used)
        options = {name: self._options(name, real.get(name)) for name in used}
        made_up = RowSearch(self._trace, options)
        numerals: list[str] = []
        if found := made_up.find():
            told = {*self._declared, *real}
            open_names = [name for name in used if uses[name].is_open and name not in told]
            unused, in_doubt = made_up.settle(open_names if features.is_raw(self.config) else [])
            if in_doubt:
                problem = f"the model's own code does not show what {listed(in_doubt)} may hold"
                raise InvalidConfig(f"{problem}; {_CURE}", "examples")
            used = [name for name in used if name not in unused]
            numerals = made_up.numerals([name for name in open_names if name in used])
        elif not self._is_told():
            cause = f"{type(made_up.error).__name__}: {str(made_up.error)[:300]}"
            problem = "the model does not say what its columns hold, and rejected each made-up row"
            raise InvalidConfig(f"{problem} ({cause}); {_CURE}", "examples") from made_up.error
        rows = [made_up.row, made_up.second_row()] if found else []
        examples = tuple(self._example({n: row[n] for n in used}) for row in rows if row)
        row = {name: real.get(name, made_up.row[name]) for name in used}
        self.feed.set_inputs(self._specs(row))
        trial = guesses.as_batch(row)
        by_readers: dict[tuple[int, ...], list[str]] = {}
        for name in used:
            by_readers.setdefault(tuple(uses[name].readers), []).append(name)
        gaps = guesses.may_be_missing(self.predict, trial, by_readers.values())
        inputs = [self._column(name, row.get(name), name in gaps) for name in uses]
        inputs = [replace(each, digits=each.name in numerals) for each in inputs]
        return inputs, examples, trial

    def _example(self, row: Row) -> Example:
        """Return a made-up row as an example, with no id of training's that it can do without."""
        for name, guess in list(row.items()):
            use, spec = self.feed.uses[name], self._declared.get(name)
            known = use.values, use.hint.values if use.hint else (), spec.categories if spec else ()
            if max(map(len, known)) <= features.MOST_CATEGORIES_SHOWN:
                continue
            for value in (name if guess.datatype == "STRING" else 0, None):
                other = row | {name: replace(guess, values=(value,))}
                if self._answers(other):
                    row = other
                    break
        return Example({name: guess.values[0] for name, guess in row.items()})

    def _is_told(self) -> bool:
        """Return whether anything but the model says what its inputs are."""
        config = self.config
        return bool(self._declared or config.examples or config.translator)

    def _find_real_row(self, names: Sequence[str]) -> Row:
        """Return the columns that real rows show, with values that the model answers if any."""
        rows = guesses.real_rows(self.config)
        shown = {name: guesses.shown_options(name, rows, self._known(name)) for name in names}
        if not any(shown.values()):
            return {}
        search = RowSearch(self._trace, {n: shown[n] or self._options(n) for n in names})
        search.find()
        return {name: guess for name, guess in search.row.items() if shown[name]}

    def _options(self, name: str, like: Guess | None = None) -> list[Guess]:
        """Return made-up values for a column, likeliest first. `like` shows its real type."""
        use = self.feed.uses[name]
        hinted = use.hint.guesses() if use.hint else []
        # The model's own code may have rounded what a later step saw as integers.
        hinted = [*(replace(g, datatype="FP64") for g in hinted if g.datatype == "INT64"), *hinted]
        spec = self._known(name) or (guesses.as_spec(name, like) if like else None)
        if spec is None and not use.is_open:
            spec = TensorSpec(name, "FP64", ())
        return guesses.options(spec, [*use.guesses(), *hinted])

    def _known(self, name: str) -> TensorSpec | None:
        """Return a column's input, if the signature or the model's record shows it."""
        spec, use = self._declared.get(name), self.feed.uses[name]
        if use.values and not (spec and spec.dtype):
            return guesses.as_spec(name, use.guesses()[0])
        return spec

    def _specs(self, row: Row) -> list[TensorSpec]:
        """Return the inputs as they are declared, completed by what a row has in them."""
        specs = dict(self._declared)
        for name, guess in row.items():
            if name not in specs or specs[name].datatype != guess.datatype:
                specs[name] = guesses.as_spec(name, guess)
            elif not (specs[name].dtype or specs[name].categories):
                zone = specs[name].zone or guess.zone
                specs[name] = structs.replace(specs[name], dtype=guess.dtype, zone=zone)
        return list(specs.values())

    def _trace(self, row: Row) -> list[Any]:
        self.feed.set_inputs(self._specs(row))
        return self.feed.trace(guesses.as_batch(row))

    def _answers(self, row: Row) -> bool:
        with suppress(Exception):
            self.feed.set_inputs(self._specs(row))
            return self._takes(guesses.as_batch(row))
        return False

    def _column(self, name: str, guess: Guess | None, nullable: bool) -> ArtifactTensor:
        """Describe one column's input. `guess` is None if the model has no use for it."""
        spec, use = self._declared.get(name), self.feed.uses[name]
        if guess is None:
            return ArtifactTensor(name, spec.datatype if spec else "STRING", (-1,), ignored=True)
        known = [
            *use.values,
            *(use.hint.values if use.hint else ()),
            *(spec.categories if spec else ()),
        ]
        tensor = features.column(name, guess.datatype, [v for v in known if isinstance(v, str)])
        return replace(tensor, nullable=nullable, dtype=guess.dtype, zone=guess.zone)

    def _takes(self, inputs: Tensors) -> bool:
        try:
            self.predict(inputs)
        except Exception:
            return False
        return True


def _is_chain(model: Any) -> bool:
    return type(model) is Pipeline and len(model) > 1


def best_of(model: Any) -> Any:
    """Return the estimator to which one of scikit-learn's searches hands its calls, or `model`."""
    searches = type(model).__module__.startswith("sklearn.model_selection")
    return getattr(model, "best_estimator_", model) if searches else model


def _labels_the_likeliest(model: Any) -> bool:
    """Return whether a classifier's `predict` is the likeliest class of its `predict_proba`."""
    if type(model) in (RandomForestClassifier, ExtraTreesClassifier):
        return bool(model.n_outputs_ == 1)
    # A VotingClassifier has probabilities only if it votes by them.
    return type(model) in (CalibratedClassifierCV, VotingClassifier)


RUNTIME = SklearnRuntime
