"""Matches a training sample's columns to a version's inputs, and turns its rows into items."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from msgspec.structs import replace

from batchline.core.config.version_config import RAW, Example, VersionConfig
from batchline.core.data.checks import listed
from batchline.core.data.columns import folded, only_count
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, INTEGER_RANGES, TEXTS
from batchline.core.errors import InvalidConfig
from batchline.core.samples.sample import TrainingRow, TrainingSample

# For each input, the column that holds it, or the columns that each hold one of its elements.
Sources: TypeAlias = dict[str, TensorSpec | tuple[TensorSpec, ...]]


def match_columns(sample: TrainingSample, inputs: Sequence[TensorSpec]) -> Sources:
    """Find the columns of each input. Raise InvalidConfig if one that is required has none.

    Names decide. Only a model's one input is filled by position, from an example that has just
    what it needs.
    """
    exact = {column.name: column for column in sample.columns if sample.named}
    alike = {folded(name): column for name, column in exact.items()}

    def find(name: str) -> TensorSpec | None:
        return exact.get(name) or alike.get(folded(name))

    used = [spec for spec in inputs if not spec.ignored]
    required = [spec for spec in used if spec.required]
    sources: Sources = {}
    lacking: list[str] = []
    for spec in used:
        whole = find(spec.name) or find(spec.model_name)
        elements = [column for name in spec.columns if (column := find(name))]
        if elements and len(elements) == len(spec.columns):
            sources[spec.name] = tuple(elements)
        elif whole and (whole.shape or not spec.shape):
            sources[spec.name] = whole
        elif whole and spec.shape == (1,):
            sources[spec.name] = (whole,)
        elif [spec] == (required or used[:1]) and (found := _by_position(sample, spec)):
            sources[spec.name] = found
        elif spec.required:
            lacking += [name for name in spec.columns if not find(name)] or [_wanted(spec)]
    if lacking or not sources:
        has = [c.name if sample.named else f"rows of {c}" for c in sample.columns]
        wanted = listed(lacking or [spec.name for spec in used])
        raise InvalidConfig(
            f"the model takes {wanted}, and the example has {listed(has)}", "example"
        )
    return sources


def used_columns(sources: Sources) -> set[str]:
    """Return the names of the columns that feed an input."""
    groups = (found if isinstance(found, tuple) else (found,) for found in sources.values())
    return {column.name for group in groups for column in group}


def for_config(sample: TrainingSample, config: VersionConfig) -> TrainingSample:
    """Return the sample without what the user's config has no use for, so that it is not sent.

    That is the columns beside the declared inputs or, behind a translator, the model's own answers.
    """
    if (config.translator or RAW).name != RAW.name:
        return sample.without_answers()
    if not (config.signature.inputs and sample.named):
        return sample
    return sample.only(used_columns(match_columns(sample, config.signature.inputs)))


def as_examples(sample: TrainingSample, inputs: Sequence[TensorSpec]) -> list[Example]:
    """Return each row as a caller would send it, with the library's answer as its outputs."""
    sources = match_columns(sample, inputs)
    fed = [(spec, sources[spec.name]) for spec in inputs if spec.name in sources]
    return [
        Example({spec.name: _value(row, found, spec) for spec, found in fed}, row.answer)
        for row in sample.rows
    ]


def named_by_position(sample: TrainingSample, names: Sequence[str]) -> TrainingSample:
    """Give an array's columns the names of a model's inputs, if there are as many of both."""
    first, *others = sample.columns
    if sample.named or len(names) < 2:
        return sample
    if others and len(sample.columns) == len(names):
        columns = [replace(c, name=name) for c, name in zip(sample.columns, names, strict=True)]
        cells = [[row.cells[column.name] for column in sample.columns] for row in sample.rows]
        profiles = [sample.profiles.get(column.name, ()) for column in sample.columns]
    elif not others and first.shape == (len(names),):
        columns = [TensorSpec(name, first.datatype, ()) for name in names]
        cells = [[None if c == "NaN" else c for c in row.cells[first.name]] for row in sample.rows]
        profiles = [(profile,) for profile in sample.profiles.get(first.name, ())]
    else:
        return sample
    rows = [
        TrainingRow(row.position, dict(zip(names, values, strict=True)), row.answer)
        for row, values in zip(sample.rows, cells, strict=True)
    ]
    by_name = dict(zip(names, profiles, strict=True)) if len(profiles) == len(names) else {}
    return replace(
        sample, columns=tuple(columns), rows=tuple(rows), profiles=by_name, named=True, guessed=True
    )


def retyped(sample: TrainingSample, columns: Mapping[str, TensorSpec]) -> TrainingSample:
    """Return the sample with some columns, given by name, read as these specs say."""

    def converted(row: TrainingRow) -> TrainingRow:
        cells = {name: _cell(row, name, spec) for name, spec in columns.items()}
        return replace(row, cells=row.cells | cells)

    specs = [
        replace(columns.get(column.name, column), name=column.name) for column in sample.columns
    ]
    return replace(sample, columns=tuple(specs), rows=tuple(map(converted, sample.rows)))


def _by_position(
    sample: TrainingSample, spec: TensorSpec
) -> TensorSpec | tuple[TensorSpec, ...] | None:
    columns = sample.columns
    if spec.columns and sample.named and not only_count([column.name for column in columns]):
        return None
    if len(columns) == 1 and (columns[0].shape or not spec.shape):
        return columns[0]
    texts = spec.datatype in TEXTS
    fitting = tuple(c for c in columns if not c.shape and (c.datatype in TEXTS) == texts)
    if not spec.shape:
        # One text beside labels and ids that are numbers.
        return fitting[0] if texts and len(fitting) == 1 else None
    return fitting if spec.shape == (-1,) or len(fitting) == math.prod(spec.shape) else None


def _wanted(spec: TensorSpec) -> str:
    return f"{spec.name} ({spec})" if spec.shape else spec.name


def _value(row: TrainingRow, found: TensorSpec | tuple[TensorSpec, ...], spec: TensorSpec) -> Any:
    if isinstance(found, tuple):
        cells = [_cell(row, column.name, spec) for column in found]
        cells = ["NaN" if cell is None else cell for cell in cells]
        return np.array(cells, object).reshape(spec.shape).tolist()
    cell = _cell(row, found.name, spec)
    takes_null = spec.nullable or not spec.required
    return "NaN" if cell is None and spec.datatype in FLOATS and not takes_null else cell


def _cell(row: TrainingRow, name: str, spec: TensorSpec) -> Any:
    """Return a cell in an input's datatype, where the example could only guess its own."""
    cell = row.cells[name]
    if cell is None or isinstance(cell, list | dict):
        return cell
    if spec.datatype == "STRING":
        return row.spelled.get(name, str(cell))
    if spec.datatype in FLOATS or spec.datatype in INTEGER_RANGES:
        if isinstance(cell, bool):
            return int(cell)
        if isinstance(cell, str) and cell.isdecimal():
            with suppress(ValueError):
                return int(cell)
    return cell
