"""Infers what neither the config nor the artifact says, from examples and trial calls."""

import datetime
from collections.abc import Mapping, Sequence, Set
from inspect import signature as arguments_of
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from batchline.core.config.version_config import RAW, STACK, VersionConfig
from batchline.core.data.batchifiers import item_signature, make_batchifier
from batchline.core.data.dummy_inputs import LONG, dummy_item
from batchline.core.data.items import Block
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, Array, Datatype, Misfit, datatype_of
from batchline.core.data.values import to_array
from batchline.core.errors import InvalidConfig
from batchline.core.interfaces.runtime import Runtime
from workers.lifecycle.examples import example_item, rounded_inputs
from workers.lifecycle.inspection.declared import is_batched, item_shape
from workers.runtimes.base import ArtifactTensor

_REMEDY = "declare it in the config's signature, or give an example"


def inputs_from_examples(
    config: VersionConfig, known: Sequence[ArtifactTensor], runtime: Runtime
) -> tuple[TensorSpec, ...]:
    """Infer the inputs' datatypes and shapes from the config's examples."""
    if (config.translator or RAW).name != RAW.name:
        problem = "the artifact does not describe the inputs that the translator must make"
        raise InvalidConfig(f"{problem}; declare them", "signature.inputs")
    names = dict.fromkeys(name for example in config.examples for name in example.inputs)
    tensors = [tensor for tensor in known if not tensor.on_request] or [*map(ArtifactTensor, names)]
    if not tensors:
        raise InvalidConfig(
            f"the artifact does not say what it takes; {_REMEDY}", "signature.inputs"
        )
    specs = []
    for tensor in tensors:
        values = [example.inputs.get(tensor.name) for example in config.examples]
        try:
            arrays = [None if v is None else _typed(v, tensor.datatype) for v in values]
        except Misfit as error:
            raise InvalidConfig(str(error), f"examples: {tensor.name}") from None
        specs.append(_spec(config, tensor, arrays, "inputs"))
    stated = {tensor.name for tensor in tensors if tensor.datatype}
    guessed = {spec.name for spec in specs if spec.datatype == "FP64"} - stated
    return _choose_floats(config, tuple(specs), guessed, runtime) if guessed else tuple(specs)


def _choose_floats(
    config: VersionConfig, wide: tuple[TensorSpec, ...], guessed: Set[str], runtime: Runtime
) -> tuple[TensorSpec, ...]:
    """Keep the guessed inputs in FP64, or make them FP32 where that is what the model takes."""
    narrow = tuple(replace(s, datatype="FP32") if s.name in guessed else s for s in wide)
    too_large = rounded_inputs(config.examples, sorted(guessed))
    # PyTorch computes in FP32 unless it is told otherwise.
    if config.runtime != "pytorch" or too_large:
        if _takes(config, wide, runtime) or not _takes(config, narrow, runtime):
            return wide
    elif not _takes(config, narrow, runtime) and _takes(config, wide, runtime):
        return wide
    if too_large:
        raise InvalidConfig(
            f"the model fails on FP64, and FP32 would round the example's {too_large[0]!r}; "
            "declare its datatype",
            "signature.inputs",
        )
    return narrow


def _takes(config: VersionConfig, inputs: tuple[TensorSpec, ...], runtime: Runtime) -> bool:
    """Return whether the model runs the first example when its inputs are these."""
    config = _untrimmed(replace(config, signature=replace(config.signature, inputs=inputs)))
    try:
        _call(config, runtime, example_item(item_signature(config), config.examples[0], ""))
    except Exception:
        return False
    return True


def _untrimmed(config: VersionConfig) -> VersionConfig:
    """Return the config without `pad`'s option `trim`, since no output is known yet."""
    choice = config.batchifier or STACK
    options = {key: value for key, value in choice.options.items() if key != "trim"}
    return replace(config, batchifier=replace(choice, options=options))


def outputs_from_trials(
    config: VersionConfig, known: Sequence[ArtifactTensor], runtime: Runtime
) -> tuple[TensorSpec, ...]:
    """Infer the outputs by calling the model. An axis is open if its length varies."""
    config = _untrimmed(config)
    signature = item_signature(config)
    examples = config.examples[:8] if (config.translator or RAW).name == RAW.name else ()
    items = [example_item(signature, e, f"examples[{i}]") for i, e in enumerate(examples)]
    try:
        rows = [_call(config, runtime, item) for item in items]
        rows = rows or [_call(config, runtime, dummy_item(signature))]
    except Exception as error:
        problem = f"a trial call to learn them failed with {type(error).__name__}: {error}"
        remedy = "" if items else "; declare them, or give an example"
        raise InvalidConfig(problem[:1000] + remedy, "signature.outputs") from error
    lengths_known = True
    if any(-1 in spec.shape for spec in signature.inputs):
        try:
            # An odd length, which no example is likely to share.
            rows.append(_call(config, runtime, dummy_item(signature, length=LONG + 5)))
        except Exception:
            lengths_known = False
    names = dict.fromkeys(name for row in rows for name in row)
    tensors = [tensor for tensor in known if not tensor.on_request] or [*map(ArtifactTensor, names)]
    if not tensors:
        raise InvalidConfig("the model returned no outputs", "signature.outputs")
    return tuple(
        _spec(config, tensor, [row.get(tensor.name) for row in rows], "outputs", lengths_known)
        for tensor in tensors
    )


def _call(config: VersionConfig, runtime: Runtime, item: Block | None) -> dict[str, Array | None]:
    """Run one item, and return its outputs under the model's names."""
    if item is None:
        raise Misfit("no small input fits the signature")
    tensors = make_batchifier(config.batchifier or STACK, config.signature).batchify([item])
    renamed = {spec.name: spec.model_name for spec in config.signature.inputs}
    takes_parameters = "parameters" in arguments_of(runtime.predict).parameters
    extra = {"parameters": dict(item.parameters)} if takes_parameters else {}
    returned = runtime.predict({renamed.get(n, n): a for n, a in tensors.items()}, **extra)
    if not isinstance(returned, Mapping):
        raise Misfit(f"expected a dict of outputs, got {type(returned).__name__}")
    row = {}
    for name, value in returned.items():
        if value is not None and is_batched(config):
            if not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0 or len(value) != 1:
                raise Misfit(f"{name!r} does not have one row for one item; use batchifier none")
            value = (
                value[:1].reshape(value.shape[1:]) if isinstance(value, np.ndarray) else value[0]
            )
        row[str(name)] = None if value is None else _as_array(value)
    return row


def _as_array(value: Any) -> Array:
    array = np.asarray(value)
    return _typed(array.tolist(), None) if array.dtype == object and array.size else array


def _typed(value: object, datatype: Datatype | None) -> Array:
    """Convert plain data to an array of `datatype`, or else of the first datatype that holds it."""
    if datatype:
        return to_array(value, datatype)
    leaves = np.array(value, dtype=object).ravel().tolist()
    if leaves and all(isinstance(leaf, datetime.date) for leaf in leaves):
        # Only the dtype is of use, since the values show no more than that they are datetimes.
        return np.zeros(np.array(value, object).shape, "datetime64[s]")
    kinds = set(map(type, leaves))
    for guess, types in (
        ("BOOL", {bool}),
        ("INT64", {int}),
        ("STRING", {str, np.str_}),
        ("BYTES", {bytes, dict}),
    ):
        if kinds and kinds <= types:
            return to_array(value, guess)
    return to_array(value, "FP64", "numbers, text or booleans, not mixed")


def _spec(
    config: VersionConfig,
    tensor: ArtifactTensor,
    arrays: Sequence[Array | None],
    side: str,
    lengths_known: bool = True,
) -> TensorSpec:
    place = f"signature.{side}"
    seen = [array for array in arrays if array is not None]
    shape = item_shape(config, tensor)
    if not seen and (shape is None or tensor.datatype is None):
        raise InvalidConfig(f"the artifact does not describe {tensor.name!r}; {_REMEDY}", place)
    if shape is None:
        if len({array.ndim for array in seen}) > 1:
            raise InvalidConfig(f"{tensor.name!r} has no fixed number of axes", place)
        axes = zip(*(array.shape for array in seen), strict=True)
        shape = tuple(a[0] if len(set(a)) == 1 and a[0] and lengths_known else -1 for a in axes)
    datatypes = [datatype_of(array) for array in seen if array.size] or [*map(datatype_of, seen)]
    # Whole numbers in one example and fractions in another mean floats.
    datatype = tensor.datatype or cast(Datatype, max(datatypes, key=FLOATS.__contains__))
    optional = len(seen) < len(arrays) and (
        side == "outputs" or tensor == ArtifactTensor(tensor.name)
    )
    return TensorSpec(tensor.name, datatype, shape, tensor.min, tensor.max, optional=optional)
