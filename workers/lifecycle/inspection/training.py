"""Takes a version's inputs from its training sample, and proves its answers on the rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from batchline.core.config.version_config import RAW, Example, VersionConfig
from batchline.core.data.columns import only_count
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, INTEGER_RANGES, TEXTS, Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.samples.matching import (
    Sources,
    as_examples,
    match_columns,
    named_by_position,
    retyped,
    used_columns,
)
from batchline.core.samples.sample import TrainingRow, TrainingSample
from batchline.core.versions import TABLE_RUNTIMES
from workers.execution.executor import Executor
from workers.lifecycle.examples import example_items
from workers.lifecycle.inspection import declared
from workers.lifecycle.inspection.independence import Tried
from workers.lifecycle.inspection.reference import first_difference
from workers.lifecycle.inspection.tolerance import tolerance_for
from workers.runtimes.base import ArtifactTensor, Description

# The fields of a spec that say how its column was in training.
_TRAINED = (
    "dtype",
    "zone",
    "categories",
    "ordered",
    "categories_dtype",
    "none_is_missing",
    "not_missing",
)
_NARROW = INTEGER_RANGES.keys() - {"INT64", "UINT64"}


def readings(sample: TrainingSample) -> Iterator[TrainingSample]:
    """Yield the ways to read a sample, likeliest first. A CSV's dates may have been mere text."""
    yield sample
    spelled = {name for row in sample.rows for name in row.spelled}
    dates = [c.name for c in sample.columns if c.datatype == "DATETIME" and c.name in spelled]
    if dates:
        yield retyped(sample, {name: TensorSpec(name, "STRING", ()) for name in dates})


def all_columns(config: VersionConfig, sample: TrainingSample) -> VersionConfig:
    """Return the config with which a table model is first loaded, to say which columns it takes."""
    names = [column.name for column in sample.columns]
    numbers = all(column.datatype not in TEXTS for column in sample.columns)
    # A frame whose columns are only numbered stands for an array.
    is_array = numbers and names[0].isdecimal() and only_count(names)
    inputs = () if is_array else sample.columns
    config = replace(config, signature=replace(config.signature, inputs=inputs))
    return replace(config, examples=(*config.examples, *(Example(r.cells) for r in sample.rows)))


def with_rows(config: VersionConfig, sample: TrainingSample | None) -> VersionConfig:
    """Return the config with the rows among its examples, for trials. It must never be stored."""
    if sample and config.signature.inputs and (config.translator or RAW).name == RAW.name:
        inputs = config.signature.inputs
        sample = named_by_position(sample, [spec.name for spec in inputs])
        # The model need not take a row that has a gap.
        whole = tuple(row for row in sample.rows if not _has_gap(row)) or sample.rows[:1]
        with suppress(InvalidConfig):
            rows = [Example(e.inputs) for e in as_examples(replace(sample, rows=whole), inputs)]
            return replace(config, examples=(*config.examples, *rows))
    return config


def with_trained_dtypes(config: VersionConfig, sample: TrainingSample) -> VersionConfig:
    """Add what the sample shows to the inputs that a config declares, where it is silent."""
    sample = named_by_position(sample, [spec.name for spec in config.signature.inputs])
    sources = match_columns(sample, config.signature.inputs)
    inputs = tuple(_completed(spec, sample, sources) for spec in config.signature.inputs)
    return replace(config, signature=replace(config.signature, inputs=inputs))


def with_inputs(
    config: VersionConfig, description: Description, sample: TrainingSample
) -> VersionConfig:
    """Declare the inputs that the artifact names, or else the sample's columns."""
    tensors = [tensor for tensor in description.inputs if not tensor.on_request]
    inputs = sample.columns
    if tensors:
        batched = replace(config, batchifier=declared.choose_batchifier(config, description))
        inputs = _of_tensors(batched, tensors, sample)
    else:
        # Nothing else can say whether such a model takes a gap.
        gaps = {name for row in sample.rows for name, cell in row.cells.items() if cell is None}
        inputs = tuple(replace(spec, nullable=spec.name in gaps) for spec in inputs)
    config = replace(config, signature=replace(config.signature, inputs=inputs))
    return with_trained_dtypes(config, sample)


def prove_rows(
    executor: Executor, sample: TrainingSample, device: str
) -> tuple[TrainingSample, list[Tried], tuple[str, ...]]:
    """Run each row alone. Raise InvalidConfig if one fails, or differs from its library's answer.

    Return the sample without what the version has no use for, the rows as items with their
    outputs, and notes.
    """
    config, signature = executor.version.config, executor.version.signature
    sample = named_by_position(sample, [spec.name for spec in signature.inputs])
    try:
        sources = match_columns(sample, signature.inputs)
    except InvalidConfig:
        if not executor.translator or any(row.answer for row in sample.rows):
            raise
        return sample, [], ("The example was not run: it is not what the translator takes.",)
    outputs = {
        spec.name if executor.translator else spec.model_name: spec
        for spec in signature.outputs
        if spec.name not in config.varying_outputs
    }
    tolerance = tolerance_for(config, device)
    spreads = {
        spec.name: _spread([row.answer[name] for row in sample.rows if name in row.answer])
        for name, spec in outputs.items()
        if spec.datatype in FLOATS and config.runtime in TABLE_RUNTIMES
    }
    rows: list[TrainingRow] = []
    tried: list[Tried] = []
    refusals: list[InvalidConfig] = []
    sample = sample.only(used_columns(sources))
    for row, example in zip(sample.rows, as_examples(sample, signature.inputs), strict=True):
        items = example_items(signature, [example])
        served = items.errors.get(0) or executor.run(items.blocks).rows()[0]
        if not isinstance(served, dict):
            refusals.append(InvalidConfig(f"the server refuses it: {served}", row.place))
            # A table that was not cleaned has gaps that the model never took.
            if row.answer or not _has_gap(row):
                raise refusals[-1]
            continue
        answer = {name: value for name, value in row.answer.items() if name in outputs}
        expected = {outputs[name].name: value for name, value in answer.items()}
        found = first_difference(signature, expected, served, tolerance)
        if found := found or _beyond_spread(expected, served, spreads):
            name, text = found
            problem = f"the server's answer is not the model's own: {text}"
            raise InvalidConfig(problem, f"{row.place}, output {name!r}")
        rows.append(replace(row, answer=answer))
        tried.append((items.blocks[0], served))
    if refusals and not rows:
        raise refusals[0]
    notes = ("The model refuses some of the example's rows that have gaps.",) if refusals else ()
    return _as_served(replace(sample, rows=tuple(rows)), signature.inputs, sources), tried, notes


def _spread(answers: Sequence[Any]) -> float:
    """Return how far apart the rows' answers lie, or 0 if that cannot be said."""
    with suppress(ValueError, TypeError):
        return float(np.nan_to_num(np.ptp(np.array(answers, np.float64), axis=0), posinf=0).max())
    return 0


def _beyond_spread(
    expected: Mapping[str, Any], served: Tensors, spreads: Mapping[str, float]
) -> tuple[str, str] | None:
    """Return an output that is off by much, considering how little the rows' answers differ.

    For tiny answers, or ones as large as timestamps, the usual tolerance would let any pass.
    """
    for name in expected.keys() & served.keys():
        if spread := spreads.get(name):
            own, got = np.array(expected[name], np.float64), served[name]
            rounding = 1e-9 if got.dtype == np.float64 else 1e-5
            allowed = spread / 100 + rounding * np.abs(own[np.isfinite(own)]).max(initial=0)
            if (off := ~np.isclose(own, got, 0, allowed, equal_nan=True)).any():
                return name, f"expected {own[off][0]}, got {got[off][0]}"
    return None


def _of_tensors(
    config: VersionConfig, tensors: Sequence[ArtifactTensor], sample: TrainingSample
) -> tuple[TensorSpec, ...]:
    """Make an input of each tensor. The sample fills in what the artifact leaves open."""
    sample = named_by_position(sample, [tensor.name for tensor in tensors])
    specs = []
    for tensor in tensors:
        shape = declared.item_shape(config, tensor)
        spec = TensorSpec(
            tensor.name,
            tensor.datatype or "FP64",
            (-1,) if shape is None else shape,
            tensor.min,
            tensor.max,
            optional=tensor.ignored,
            nullable=tensor.nullable,
            ignored=tensor.ignored,
        )
        specs.append(replace(spec, columns=tensor.columns) if tensor.columns else spec)
    scalars = {column.name for column in sample.columns if not column.shape}
    for at, tensor in enumerate(tensors):
        if tensor.shape is None and tensor.name in scalars:
            specs[at] = replace(specs[at], shape=())
    sources = match_columns(sample, specs)
    for at, (spec, tensor) in enumerate(zip(specs, tensors, strict=True)):
        if (found := sources.get(spec.name)) is None:
            continue
        columns = found if isinstance(found, tuple) else (found,)
        if tensor.shape is None or (isinstance(found, tuple) and spec.shape == (-1,)):
            spec = replace(spec, shape=(len(found),) if isinstance(found, tuple) else found.shape)
        shown = {column.datatype for column in columns}
        datatype = shown.pop() if len(shown) == 1 else spec.datatype
        # An array of whole numbers says little of the next caller's, and a graph has its own type.
        is_column = tensor.omissible and not spec.shape and not sample.guessed
        if is_column and tensor.booleans and datatype in _NARROW:
            # The next row need not fit the width that training's did. The dtype records it.
            datatype = "INT64"
        is_floats = bool(tensor.booleans) and datatype in FLOATS and not sample.guessed
        if tensor.datatype is None or (datatype in tensor.also and (is_column or is_floats)):
            unsure = sample.guessed and config.runtime == "pytorch" and datatype == "FP64"
            spec = replace(spec, datatype="FP32" if unsure else datatype)
        specs[at] = spec
    return tuple(specs)


def _completed(spec: TensorSpec, sample: TrainingSample, sources: Sources) -> TensorSpec:
    found = sources.get(spec.name)
    if isinstance(found, tuple):
        if spec.datatype not in {"BOOL", *TEXTS} and any(c.datatype == "BOOL" for c in found):
            spec = replace(spec, booleans=True)
        names = tuple(column.name for column in found)
        nameable = sample.named and spec.shape == (len(names),) and not names[0].isdecimal()
        return replace(spec, columns=spec.columns or names) if nameable else spec
    if found is None or spec.shape:
        return spec
    if any(row.answer and row.cells[found.name] is None for row in sample.rows):
        spec = replace(spec, nullable=True)
    widened = found.datatype in _NARROW and spec.datatype == "INT64"
    # Times in another unit, as MLflow declares them, are still in the example's zone.
    kinds = {(each.dtype or found.dtype or "").partition("[")[0] for each in (spec, found)}
    if not (widened or found.datatype == spec.datatype) or len(kinds) > 1:
        return spec
    if spec.categories and not found.categorical:
        return spec
    return replace(spec, **{key: getattr(spec, key) or getattr(found, key) for key in _TRAINED})


def _has_gap(row: TrainingRow) -> bool:
    return any(
        cell is None or (isinstance(cell, list) and "NaN" in cell) for cell in row.cells.values()
    )


def _as_served(
    sample: TrainingSample, inputs: Sequence[TensorSpec], sources: Sources
) -> TrainingSample:
    """Correct each column whose datatype was guessed wrongly, and forget the file's spellings."""

    def kind(spec: TensorSpec) -> str:
        return "number" if spec.datatype in {*FLOATS, *INTEGER_RANGES, "BOOL"} else spec.datatype

    wrong = {
        found.name: TensorSpec(found.name, spec.datatype, ())
        for spec in inputs
        if isinstance(found := sources.get(spec.name), TensorSpec)
        and not found.shape
        and kind(found) != kind(spec)
    }
    sample = retyped(sample, wrong)
    rows = tuple(replace(row, spelled={}) for row in sample.rows)
    return replace(sample, rows=rows)
