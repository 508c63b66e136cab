"""Holds the profiles of a version's reference data, and makes them from an example or a table."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from batchline.client.example.columns import Column
from batchline.client.example.profiles import profile_columns
from batchline.client.example.sampling import rows_to_read
from batchline.core.data.datetimes import NAT
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import InvalidConfig
from batchline.core.samples.matching import match_columns, named_by_position
from batchline.core.samples.sample import ColumnProfile, TrainingSample

# By a tensor's name: a profile for each element of a vector, or else one for all its values.
Profiles: TypeAlias = dict[str, tuple[ColumnProfile, ...]]


class ReferenceProfiles(msgspec.Struct, frozen=True):
    """The profiles of a version's inputs and outputs. Each counts rows, not elements."""

    inputs: Profiles
    outputs: Profiles = {}


def compared_outputs(signature: Signature) -> list[TensorSpec]:
    """Return a version's outputs. Ranked classes and their scores become just the best of each."""
    specs = signature.outputs
    # With `boxes` or `starts` beside them, they list findings, whose number is what matters.
    if {spec.name: spec.shape for spec in specs} != {"labels": (-1,), "scores": (-1,)}:
        return [*specs]
    return [TensorSpec(spec.name, spec.datatype, ()) for spec in specs]


def as_compared(spec: TensorSpec, cells: pa.Array) -> pa.Array:
    """Return the first element of each list, if `compared_outputs` has made it a single value."""
    if spec.shape or not pa.types.is_nested(cells.type):
        return cells
    return pc.list_element(pc.list_slice(cells, 0, 1, return_fixed_size_list=True), 0)


def of_sample(sample: TrainingSample, inputs: Sequence[TensorSpec]) -> Profiles:
    """Return the profiles of an example's columns, under the inputs that they fill."""
    sample = named_by_position(sample, [spec.name for spec in inputs])
    try:
        sources = match_columns(sample, inputs)
    except InvalidConfig:
        # It is what the model takes, and not what its translator does.
        return {}
    profiles = {}
    for name, found in sources.items():
        columns = found if isinstance(found, tuple) else (found,)
        if all(column.name in sample.profiles for column in columns):
            each = (_by_row(column, sample.profiles[column.name]) for column in columns)
            profiles[name] = tuple(profile for own in each for profile in own)
    return profiles


def of_tables(tables: Iterable[pa.Table], rows: int, specs: Sequence[TensorSpec]) -> Profiles:
    """Return the profiles of tables that have a column for each spec, and `rows` rows at most.

    Of many rows, as many are drawn as from an example.
    """
    drawn, start, positions = [], 0, None
    for table in tables:
        if positions is None and len(table):
            positions = np.asarray(rows_to_read(rows, table.nbytes // (8 * len(table))))
        if positions is not None:
            first, last = positions.searchsorted([start, start + len(table)])
            drawn.append(table.take(positions[first:last] - start))
            start += len(table)
    if not drawn:
        return {}
    # A column that a whole table lacks has no type there.
    whole = pa.concat_tables(drawn, promote_options="default")
    specs = [spec for spec in specs if whole[spec.name].null_count < len(whole)]
    columns = [_column(s, as_compared(s, whole[s.name].combine_chunks())) for s in specs]
    profiles = profile_columns(columns)
    return {spec.name: _by_row(spec, profiles[spec.name]) for spec in specs if profiles}


def _by_row(spec: TensorSpec, profiles: tuple[ColumnProfile, ...]) -> tuple[ColumnProfile, ...]:
    """Count a large tensor's profile by its rows, since one row's elements are not independent."""
    size = math.prod(spec.shape)
    if len(profiles) != 1 or size <= 1 or (profile := profiles[0]).measure != "value":
        return profiles
    return (replace(profile, count=profile.count // size, missing=profile.missing // size, top=()),)


def _column(spec: TensorSpec, cells: pa.Array) -> Column:
    missing = cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if spec.datatype == "DATETIME" and not spec.shape:
        missing = pc.equal(cells, NAT).fill_null(True).to_numpy(zero_copy_only=False)
    given = cells.filter(~missing)
    if spec.shape and -1 not in spec.shape:
        flat = pc.list_flatten(given, recursive=True).to_numpy(zero_copy_only=False)
        found = flat.reshape(len(given), *spec.shape)
    else:
        found = given.to_numpy(zero_copy_only=False)
    values = np.zeros((len(cells), *found.shape[1:]), found.dtype)
    values[~missing] = found
    return Column(spec, values, missing)
