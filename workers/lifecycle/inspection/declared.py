"""Checks a config's signature and batchifier against what the artifact says of itself."""

from collections.abc import Sequence

from msgspec.structs import replace

from batchline.core.config.version_config import STACK, Choice, VersionConfig
from batchline.core.data.checks import listed
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import TEXTS
from batchline.core.errors import InvalidConfig
from workers.runtimes.base import ArtifactTensor, Description

NONE = Choice("none")


def name_positions(signature: Signature, inputs: Sequence[ArtifactTensor]) -> Signature:
    """Replace each `tensor: "#N"` by the name of the model's input N."""
    names = {f"#{position}": tensor.name for position, tensor in enumerate(inputs)}
    named = [
        replace(s, tensor=names[s.tensor]) if s.tensor in names else s for s in signature.inputs
    ]
    return replace(signature, inputs=tuple(named))


def choose_batchifier(config: VersionConfig, description: Description) -> Choice:
    """Return the version's batchifier, which is `none` if the model has no batch axis.

    The first axis is the batch axis if it is open or 1 on every input and output in use.
    """
    chosen = config.batchifier or description.batchifier
    inputs = _in_use(description.inputs, config.signature.inputs)
    for tensor in inputs + _in_use(description.outputs, config.signature.outputs):
        if tensor.shape is not None and tensor.shape[:1] not in ((-1,), (1,)):
            if config.batchifier and config.batchifier.name != NONE.name:
                raise InvalidConfig(
                    f"{config.batchifier.name} needs a batch axis, but the model's "
                    f"{tensor.name!r} has shape {list(tensor.shape)}; use none",
                    "batchifier",
                )
            return NONE
    return chosen or STACK


def why_alone(config: VersionConfig, description: Description) -> str:
    """Say why the artifact itself rules out batches, or return "" if it does not."""
    if not is_batched(config):
        return "it has no batch axis"
    for tensor in _in_use(description.inputs, config.signature.inputs):
        if tensor.shape and tensor.shape[0] == 1:
            return f"its batch size is fixed at 1: {tensor.name!r} has shape {list(tensor.shape)}"
    return description.runs_alone


def is_batched(config: VersionConfig) -> bool:
    return (config.batchifier or STACK).name != NONE.name


def item_shape(config: VersionConfig, tensor: ArtifactTensor) -> tuple[int, ...] | None:
    return tensor.shape[1:] if tensor.shape and is_batched(config) else tensor.shape


def merge_inputs(
    config: VersionConfig, tensors: Sequence[ArtifactTensor]
) -> tuple[TensorSpec, ...]:
    """Return the declared inputs, checked against the artifact's, or else the artifact's own.

    The result is empty if none are declared and the artifact says too little.
    """
    specs = _merge(config, config.signature.inputs, tensors, "inputs")
    fed = {spec.model_name for spec in specs if spec.default is not None or not spec.optional}
    for tensor in tensors:
        if (
            specs
            and not (tensor.on_request or tensor.omissible or tensor.ignored)
            and tensor.name not in fed
        ):
            raise InvalidConfig(
                f"the model needs the input {tensor.name!r}, {_shown(config, tensor)}, but the "
                "signature leaves it out or makes it optional without a default",
                "signature.inputs",
            )
    return specs


def merge_outputs(
    config: VersionConfig, tensors: Sequence[ArtifactTensor]
) -> tuple[TensorSpec, ...]:
    """Do for the outputs what `merge_inputs` does. A signature may leave outputs out."""
    return _merge(config, config.signature.outputs, tensors, "outputs")


def _merge(
    config: VersionConfig,
    specs: tuple[TensorSpec, ...],
    tensors: Sequence[ArtifactTensor],
    side: str,
) -> tuple[TensorSpec, ...]:
    if not specs:
        read = []
        for tensor in _in_use(tensors, ()):
            shape = item_shape(config, tensor)
            if tensor.datatype is None or shape is None:
                return ()
            spec = TensorSpec(tensor.name, tensor.datatype, shape, tensor.min, tensor.max)
            read.append(_with_facts(spec, tensor))
        return tuple(read)
    named = {tensor.name: tensor for tensor in tensors}
    for index, spec in enumerate(specs if tensors else ()):
        place = f"signature.{side}[{index}]"
        if spec.model_name not in named:
            raise InvalidConfig(
                f"the signature has {spec.model_name!r}, but the model's {side} are "
                f"{', '.join(tensor.name for tensor in tensors[:30])}; to rename one, set `tensor`",
                place,
            )
        _check_agreement(config, spec, named[spec.model_name], place, side == "outputs")
        _check_facts(spec, named[spec.model_name], place)
    return tuple(_with_facts(s, named[s.model_name]) for s in specs) if tensors else specs


def _with_facts(spec: TensorSpec, tensor: ArtifactTensor) -> TensorSpec:
    """Add what the artifact knows of a tensor and the config does not say."""
    if spec.datatype == tensor.datatype and not (spec.dtype or spec.categories):
        zone = spec.zone or tensor.zone
        spec = replace(spec, dtype=tensor.dtype, zone=zone, categories=tensor.categories)
    return replace(
        spec,
        nullable=spec.nullable or tensor.nullable,
        columns=spec.columns or (tensor.columns if spec.shape == (len(tensor.columns),) else ()),
        classes=spec.classes or tensor.classes,
        not_missing=tuple(dict.fromkeys(spec.not_missing + tensor.not_missing)),
        booleans=spec.booleans or (tensor.booleans and spec.datatype not in {"BOOL", *TEXTS}),
        digits=spec.digits or (tensor.digits and spec.datatype == tensor.datatype),
        optional=spec.optional or tensor.ignored,
        ignored=tensor.ignored,
    )


def _check_facts(spec: TensorSpec, tensor: ArtifactTensor, place: str) -> None:
    """Refuse a config that contradicts the model's columns or classes. It may rename columns."""
    positions = {name: position for position, name in enumerate(tensor.columns)}
    if any(positions.get(name, at) != at for at, name in enumerate(spec.columns)):
        raise InvalidConfig(f"the model's columns are {listed(tensor.columns)}", f"{place}.columns")
    if spec.classes and tensor.classes and spec.classes != tensor.classes:
        raise InvalidConfig(f"the model's classes are {listed(tensor.classes)}", f"{place}.classes")
    if spec.ignored and not tensor.ignored:
        raise InvalidConfig(f"the model uses {spec.name!r}", f"{place}.ignored")


def _check_agreement(
    config: VersionConfig, spec: TensorSpec, tensor: ArtifactTensor, place: str, may_widen: bool
) -> None:
    spec = TensorSpec(spec.name, spec.datatype, spec.model_shape)
    shape = item_shape(config, tensor)
    datatype_fits = tensor.datatype is None or spec.datatype in (tensor.datatype, *tensor.also)
    if datatype_fits and (shape is None or _fits(spec.shape, shape, may_widen)):
        return
    hint = ""
    if (
        datatype_fits
        and tensor.shape
        and len(spec.shape) == len(tensor.shape)
        and is_batched(config)
    ):
        hint = "; a signature describes one item, without the batch axis"
    raise InvalidConfig(
        f"the signature says that {spec.name!r} is {spec}, but in the model it is "
        f"{_shown(config, tensor)}{hint}",
        place,
    )


def _fits(declared: tuple[int, ...], stated: tuple[int, ...], may_widen: bool) -> bool:
    """Return whether a declared shape agrees with the artifact's.

    An open axis may be declared fixed. Only an output's fixed axis may be declared open.
    """
    return len(declared) == len(stated) and all(
        theirs in (-1, ours) or (may_widen and ours == -1)
        for ours, theirs in zip(declared, stated, strict=True)
    )


def _in_use(tensors: Sequence[ArtifactTensor], specs: Sequence[TensorSpec]) -> list[ArtifactTensor]:
    names = {spec.model_name for spec in specs}
    return [
        tensor for tensor in tensors if (tensor.name in names if specs else not tensor.on_request)
    ]


def _shown(config: VersionConfig, tensor: ArtifactTensor) -> str:
    shape = item_shape(config, tensor)
    shown = "any shape" if shape is None else f"shape {list(shape)}"
    return f"{tensor.datatype or 'a tensor'} of {shown}"
