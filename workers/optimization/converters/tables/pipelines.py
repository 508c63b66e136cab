"""Walks a scikit-learn model with a sample of its data, and converts each step that it can.

A step is converted only if it then gives what the library gives on the sample. Any other stays, and
is found again at load by its path in the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from batchline.core.data.estimators import estimator_answer
from workers.optimization.converters.tables import last_steps, lookups, samples
from workers.optimization.converters.tables.last_steps import library_of
from workers.optimization.converters.tables.samples import Stays
from workers.optimization.converters.tables.skl2onnx_graphs import graph_of
from workers.runtimes.tabular.converted import estimators, transformers
from workers.runtimes.tabular.converted.data import layout_of, numbers, take
from workers.runtimes.tabular.converted.estimators import LastStep
from workers.runtimes.tabular.converted.parts import Host, inner_steps
from workers.runtimes.tabular.converted.transformers import Branch, Branches, Serial, Transformer
from workers.runtimes.tabular.sklearn import best_of

# How far rounding may move a result, as a share of its row's largest value.
ROUNDING = {"float64": 1e-9, "float32": 1e-5}


@dataclass(frozen=True)
class PlacedStep:
    """A step of the model, with its path and its name as `set_params` knows it."""

    step: Any
    path: tuple[int, ...] = ()
    name: str = ""

    def inner(self) -> list["PlacedStep"]:
        return [
            PlacedStep(step, (*self.path, at), "__".join(filter(None, (self.name, name))))
            for at, (name, step) in enumerate(inner_steps(self.step))
        ]

    def flat(self) -> list["PlacedStep"]:
        """Return the steps that run one after the other, without those that do nothing."""
        step = self.step
        if best_of(step) is not step or _kind(step) == "Pipeline":
            return [each for inner in self.inner() for each in inner.flat()]
        idle = step is None or isinstance(step, str)
        idle |= _kind(step) == "FunctionTransformer" and step.func is None and not step.validate
        return [] if idle else [self]


@dataclass(frozen=True)
class Flow:
    """The sample at one place of the model, and what will give the data there when it is served."""

    data: Any
    # "inputs", "library" or "converted".
    source: str


class PipelineWalk:
    """Converts one model. Afterwards its fields say what became of the steps."""

    def __init__(self, host: Host, known_categories: dict[str, Any], lossy: bool) -> None:
        self._host, self._known_categories, self._lossy = host, known_categories, lossy
        # A sentence for each step that stays.
        self.notes: list[str] = []
        self.converted_any = False
        self.rounded_any = False
        # Whether a step that stays gets the version's own inputs.
        self.takes_frame = False
        # Trees turn the smallest difference in a step before them into another branch.
        self._to_the_bit = False
        # XGBoost tells a zero that a sparse matrix stores from one that it leaves out.
        self._keeps_stored_zeros = False

    def convert(self, data: Any) -> tuple[Serial, LastStep]:
        *steps, last = PlacedStep(self._host.model).flat()
        self._to_the_bit = last_steps.has_trees(last.step)
        may_wrap = self._to_the_bit and not last_steps.reader_of(last.step)
        self._keeps_stored_zeros = may_wrap or library_of(last.step) == "xgboost"
        if not hasattr(last.step, "predict"):
            serial, flow = self._serial([*steps, last], Flow(data, "inputs"))
            if not samples.is_numeric(flow.data):
                raise Stays("it does not give only numbers")
            given = flow.data.toarray() if samples.is_sparse(flow.data) else np.asarray(flow.data)
            return serial, estimators.Transformed(samples.form_of(given))
        serial, flow = self._serial(steps, Flow(data, "inputs"))
        with self._trying(last):
            before, estimator = self._estimator(last.step, flow)
            return Serial([*serial.steps, *before]), estimator
        return serial, estimators.LibraryEstimator(list(last.path), self._form(flow))

    @contextmanager
    def _trying(self, placed: PlacedStep) -> Iterator[None]:
        """End the block with a note if the step turns out to stay."""
        before = len(self.notes), self.converted_any
        try:
            yield
            self.converted_any = True
        except Exception as error:
            why = str(error) if isinstance(error, Stays) else "its converter fails on it"
            what = f"The step {placed.name!r}" if placed.name else "The estimator"
            note = f"{what} ({type(placed.step).__name__}) stays as it is, since {why}."
            self.notes[before[0] :], self.converted_any = [note], before[1]

    def _form(self, flow: Flow) -> Any:
        """Return the form in which a step that stays must be given this data, if not as it is."""
        self.takes_frame |= flow.source == "inputs"
        return samples.form_of(flow.data) if flow.source == "converted" else None

    def _serial(self, steps: Sequence[PlacedStep], flow: Flow) -> tuple[Serial, Flow]:
        serial, waiting = Serial([]), list(steps)
        while waiting:
            group = _with_its_encoder(waiting)
            made, given = self._attempt(group, flow)
            if made is None and len(group) > 1:
                # The imputer and the encoder each get a turn, and a note, of their own.
                self.notes.pop()
                made, given = self._attempt(group := group[:1], flow)
            path, layout = list(group[0].path), layout_of(given)
            step = made or transformers.LibraryTransformer(path, self._form(flow), layout)
            serial.steps.append(step)
            flow = Flow(given, "converted" if made else "library")
            del waiting[: len(group)]
        return serial, flow

    def _attempt(self, group: Sequence[PlacedStep], flow: Flow) -> tuple[Transformer | None, Any]:
        """Return the steps as one converted step, or None, and what the library gives for them."""
        given = deepcopy(flow.data)
        for placed in group:
            given = placed.step.transform(given)
        with self._trying(group[-1]):
            return self._transformer(group, flow, given), given
        return None, given

    def _transformer(self, group: Sequence[PlacedStep], flow: Flow, given: Any) -> Transformer:
        """Convert a step, or imputers with their encoder. `given` is their own output."""
        step, data, kind = group[-1].step, flow.data, _kind(group[-1].step)
        if not kind or (kind == "FunctionTransformer" and not _ufunc_of(step)):
            raise Stays("it runs code of its own")
        if hasattr(step, "build_analyzer"):
            raise Stays("ONNX Runtime splits text differently")
        if not samples.is_numeric(given):
            raise Stays("it does not give only numbers")
        if kind in ("ColumnTransformer", "FeatureUnion"):
            return self._branches(group[-1], flow, given)
        made: Any
        if kind in lookups.ENCODERS:
            made = lookups.lookup_of([each.step for each in group], data)
            made.open(self._host)
            if not samples.same(given, made.run(data), 0):
                raise Stays("a table of its categories would give other numbers")
            return made  # type: ignore[no-any-return]
        samples.require_numbers(data)
        if self._keeps_stored_zeros and samples.is_sparse(given):
            raise Stays("the estimator may tell which zeros its sparse matrix stores")
        precision: Any = "float32" if samples.form_of(given).dtypes[0] == "float32" else "float64"
        if kind == "SimpleImputer":
            made = _imputation(step, precision)
        elif kind == "FunctionTransformer":
            made = transformers.Ufunc(_ufunc_of(step), precision)
        else:
            graph = graph_of(step, data.shape[1], precision == "float32")
            made = transformers.GraphTransformer(graph=graph)
        # A product of matrices is not exact to the bit in the library either.
        exact = self._to_the_bit and not hasattr(step, "components_")
        self._check(made, made.run, step.transform, data, 0 if exact else ROUNDING[precision])
        return made  # type: ignore[no-any-return]

    def _branches(self, placed: PlacedStep, flow: Flow, given: Any) -> Branches:
        step, branches = placed.step, []
        if step.transformer_weights:
            raise Stays("it weighs its branches")
        for (name, _), inner in zip(inner_steps(step), placed.inner(), strict=True):
            positions = _positions(step, name, flow.data)
            if (isinstance(inner.step, str) and inner.step == "drop") or positions == []:
                continue
            part = flow.data if positions is None else take(flow.data, positions)
            serial, end = self._serial(inner.flat(), replace(flow, data=part))
            if not samples.is_table(end.data):
                raise Stays("a branch does not give a table")
            branches.append(Branch(positions, serial))
        # Sparse matrices are joined by scipy, which only comes with scikit-learn.
        sparse = samples.is_sparse(given) if self._keeps_stored_zeros else samples.is_wide(given)
        return Branches(branches, sparse=sparse and bool(self.notes))

    def _estimator(self, model: Any, flow: Flow) -> tuple[list[Transformer], LastStep]:
        """Convert the last step. Return it after any steps that prepare its own columns."""
        data, library = flow.data, partial(estimator_answer, model)
        outputs = library(deepcopy(data))
        single = any(values.dtype == np.float32 for values in outputs.values())
        tolerance = ROUNDING["float32" if single else "float64"]
        made: Any
        if not (read := last_steps.reader_of(model)):
            try:
                made = last_steps.graph_estimator(model, data, outputs, lossy=False)
                self._check(made, made.run, library, data, tolerance)
                samples.require_same_labels(made.run, library, data)
            except Stays:
                if not self._lossy:
                    raise
                made = last_steps.graph_estimator(model, data, outputs, lossy=True)
                self._check(made, made.run, library, data, None)
                self.rounded_any = True
            return [], made
        ensemble = read(model)
        known = self._known_categories if flow.source == "inputs" else {}
        codes = last_steps.category_codes(model, data, known) or self._own_encoder(model, data)
        if not (codes or samples.is_numeric(data)):
            raise Stays("it does not take only numbers")
        if library_of(model) == "xgboost":
            ensemble.settings["zero_is_missing"] = samples.is_sparse(data)
        before = Serial([codes] if codes else [])
        before.open(self._host)
        made = ensemble.estimator(data)
        self._check(made, lambda rows: made.run(before.run(rows)), library, data, tolerance)
        return before.steps, made

    def _own_encoder(self, model: Any, data: Any) -> Branches | None:
        """Convert the encoder that HistGradientBoosting has for its categorical columns."""
        if (inner := getattr(model, "_preprocessor", None)) is None:
            return None
        coded, others = (_positions(inner, name, data) for name in ("encoder", "numerical"))
        lookup = lookups.lookup_of([inner.named_transformers_["encoder"]], take(data, coded))
        return Branches([Branch(coded, lookup), Branch(others, Serial())][: 2 if others else 1])

    def _check(
        self,
        made: Any,
        run: Callable[[Any], Any],
        library: Callable[[Any], Any],
        data: Any,
        tolerance: float | None,
    ) -> None:
        """Make a step refuse what the library does. Raise Stays if it then differs from it."""
        try:
            made.open(self._host)
            run(deepcopy(data))
        except Exception as error:
            raise Stays("ONNX Runtime cannot run it in the library's precision") from error
        samples.copy_refusals(made, run, library, data)
        if tolerance is not None:
            samples.require_same(run, library, data, tolerance)


def _kind(step: Any) -> str:
    """Return the name of one of scikit-learn's own classes, or "" for any other, subclasses too."""
    return type(step).__name__ if library_of(step) == "sklearn" else ""


def _ufunc_of(step: Any) -> str:
    """Return the name of numpy's function that a FunctionTransformer applies, or ""."""
    name = getattr(step.func, "__name__", "")
    plain = isinstance(step.func, np.ufunc) and step.func is getattr(np, name, None)
    return name if plain and not step.kw_args else ""


def _with_its_encoder(steps: Sequence[PlacedStep]) -> Sequence[PlacedStep]:
    """Return the first step, or else the first imputers and the encoder that they lead to."""
    for count, placed in enumerate(steps, 1):
        if _kind(placed.step) in lookups.ENCODERS:
            return steps[:count]
        if _kind(placed.step) != "SimpleImputer" or placed.step.add_indicator:
            break
    return steps[:1]


def _imputation(step: Any, precision: str) -> transformers.Imputation:
    """Convert a SimpleImputer. ONNX's own Imputer has no FP64."""
    if not isinstance(step.missing_values, int | float):
        raise Stays("its marker for a gap is no number")
    values = numbers(step.statistics_.astype(precision)).tolist()
    indicated = step.indicator_.features_.tolist() if step.add_indicator else []
    return transformers.Imputation(values, float(step.missing_values), indicated)


def _positions(step: Any, name: str, data: Any) -> Any:
    """Return the columns of the data that a branch gets, as `Branch` holds them."""
    if _kind(step) == "FeatureUnion":
        return None
    if not samples.is_table(data):
        raise Stays("it takes neither a pandas frame nor an array")
    positions = [int(position) for position in step._transformer_to_input_indices[name]]
    if hasattr(step, "feature_names_in_") and samples.is_frame(data):
        # The library finds them by name, and a step before it may have moved them.
        positions = [data.columns.get_loc(step.feature_names_in_[at]) for at in positions]
    (chosen,) = (columns for own, _, columns in step.transformers_ if own == name)
    return positions[0] if np.isscalar(chosen) else positions
