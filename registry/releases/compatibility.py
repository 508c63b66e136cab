"""Finds the differences between two versions that would break the callers of the first."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from batchline.core.config.version_config import RAW
from batchline.core.data.checks import listed
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.versions import Version


def breaking_changes(old: Version, new: Version) -> list[str]:
    """Return a sentence for each change from `old` to `new` that could break a caller.

    A change breaks callers if `new` refuses a request that `old` accepts, or gives a reply of
    another form.
    """
    before, after = old.signature, new.signature
    changes = [*_inputs(before, after), *_outputs(before, after), *_parameters(before, after)]
    changes += _unlisted_classes(old, after)
    if old.whole_tensors != new.whole_tensors:
        verb = "no longer counts" if new.whole_tensors else "now counts"
        changes.append(f"the first axis {verb} items on the tensor protocols")
    return changes


def _inputs(before: Signature, after: Signature) -> Iterator[str]:
    known = {spec.name: spec for spec in before.inputs}
    yield from _names("input", before.inputs, after.inputs)
    for new in after.inputs:
        old = known.get(new.name)
        if new.required and not (old and old.required):
            yield f"the input {new.name} is {'now' if old else 'new and'} required"
        if new.ignored:
            continue
        if old and (old.datatype != new.datatype or not new.accepts_shape(old.shape)):
            yield f"the input {new.name} was {old}, and is now {new}"
        if old:
            yield from _bounds(f"the input {new.name}", old, new)
            yield from _cells(old, new)


def _cells(old: TensorSpec, new: TensorSpec) -> Iterator[str]:
    if old.columns and new.columns and old.columns != new.columns:
        yield f"the input {new.name} {_change('columns', old.columns, new.columns)}"
    if old.nullable and not new.nullable and new.required:
        yield f"the input {new.name} may no longer be null"
    if old.booleans and not new.booleans:
        yield f"the input {new.name} no longer takes true and false"
    if old.datatype == new.datatype == "DATETIME" and new.dtype and not new.zone:
        if old.zone or not old.dtype:
            yield f"the input {new.name} no longer takes times with an offset"
    elif old.zone and new.zone and old.zone != new.zone:
        yield f"the input {new.name} reads a time with no offset in {new.zone}, not {old.zone}"


def _outputs(before: Signature, after: Signature) -> Iterator[str]:
    known = {spec.name: spec for spec in before.outputs}
    yield from _names("output", before.outputs, after.outputs)
    for new in after.outputs:
        old = known.get(new.name)
        if old and (old.datatype != new.datatype or not old.accepts_shape(new.shape)):
            yield f"the output {new.name} was {old}, and is now {new}"
        if old and new.optional and not old.optional:
            yield f"the output {new.name} may now be absent"
        if old and old.classes and new.classes and old.classes != new.classes:
            yield f"the output {new.name} {_change('classes', old.classes, new.classes)}"


def _unlisted_classes(old: Version, after: Signature) -> Iterator[str]:
    """Report changed classes where the old signature does not list them.

    A stored version may have its classes only as its translator's labels, or in a note.
    """
    unlisted = {spec.name: spec for spec in old.signature.outputs if not spec.classes}
    labels = (old.config.translator or RAW).options.get("labels")
    for new in after.outputs:
        if not (new.classes and new.name in unlisted):
            continue
        start = f"The columns of {unlisted[new.name].model_name} are the classes "
        noted = [note[len(start) : -1] for note in old.inspection.notes if note.startswith(start)]
        # A note may end after a hundred classes.
        same = [", ".join(map(str, new.classes[:end])) for end in (100, None)]
        for was in [", ".join(map(str, labels))] if isinstance(labels, list | tuple) else noted:
            if was and was not in same:
                yield f"the output {new.name} {_change('classes', was.split(', '), new.classes)}"


def _change(kind: str, old: Sequence[object], new: Sequence[object]) -> str:
    """Describe how a list changed, starting at the first difference if it is far into the list."""
    pairs = enumerate(zip_longest(old, new))
    first = next((position for position, (was, now) in pairs if str(was) != str(now)), 0)
    start, place = (first, f" from position {first}") if first >= 20 else (0, "")
    return f"had the {kind} {listed(old[start:])}{place}, and now has {listed(new[start:])}"


def _parameters(before: Signature, after: Signature) -> Iterator[str]:
    if before.any_parameters and not after.any_parameters:
        yield "parameters that are not declared are now refused"
    declared = {spec.name: spec for spec in after.parameters}
    for old in before.parameters:
        new, name = declared.get(old.name), f"the parameter {old.name}"
        if new is None:
            if not after.any_parameters:
                yield f"{name} is gone"
        elif old.type != new.type and (old.type, new.type) != ("integer", "number"):
            yield f"{name} was of the type {old.type}, and is now of the type {new.type}"
        else:
            yield from _bounds(name, old, new)
            if new.choices and not (old.choices and set(old.choices) <= set(new.choices)):
                yield f"{name} now takes only {', '.join(new.choices)}"


def _names(kind: str, before: Sequence[TensorSpec], after: Sequence[TensorSpec]) -> Iterator[str]:
    old, new = [spec.name for spec in before], [spec.name for spec in after]
    gone = [name for name in old if name not in new]
    yield from (f"the {kind} {name} is gone" for name in gone)
    # Some wire formats name no tensor, and go by position.
    if not gone and new[: len(old)] != old:
        yield f"the {kind}s are now in the order {', '.join(new)}"


def _bounds(
    name: str, old: TensorSpec | ParameterSpec, new: TensorSpec | ParameterSpec
) -> Iterator[str]:
    if new.min is not None and new.min > (-math.inf if old.min is None else old.min):
        yield f"{name} must now be at least {new.min}"
    if new.max is not None and new.max < (math.inf if old.max is None else old.max):
        yield f"{name} must now be at most {new.max}"
