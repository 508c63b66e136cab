"""Combines items' tensors into one call of the model, and splits its outputs again.

Only batchifiers know about the batch axis.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, structs

from batchline.core.config import options as _options
from batchline.core.config.version_config import STACK, Choice, VersionConfig
from batchline.core.data.items import Block
from batchline.core.data.signature import Shape, Signature, TensorSpec
from batchline.core.data.tensors import BLANKS, DTYPES, TEXTS, Array, Misfit, Tensors
from batchline.core.data.values import to_array
from batchline.core.errors import InvalidConfig, InvalidOutput


class Stack:
    """The `stack` batchifier, which batches items whose shapes are equal. The others extend it."""

    Options: ClassVar[type[_options.Options]] = _options.Options

    def __init__(self, options: Any, signature: Signature) -> None:
        self.options = options
        # What one item must bring: the model's signature, less any input made here.
        self.signature = signature
        self._into = {
            s.name: (s.shape, s.model_shape) for s in signature.inputs if s.reshape is not None
        }
        self._back = {
            s.name: (s.model_shape, s.shape) for s in signature.outputs if s.reshape is not None
        }

    def batches(self, blocks: Sequence[Block], size: int, slack: int) -> Iterator[list[Block]]:
        """Group blocks into calls of at most `size` items. Their parameters must be equal.

        `slack` is how many positions of padding cost as much as one more call. Only `Pad` uses it.
        """
        groups: dict[Hashable, list[Block]] = {}
        for block in blocks:
            groups.setdefault(self._kind(block), []).append(block)
        for group in groups.values():
            yield from split(group, size)

    def _kind(self, block: Block) -> Hashable:
        """Return a key that is equal for blocks that may share a call."""
        return block.layout()

    def batchify(self, blocks: Sequence[Block]) -> Tensors:
        """Return the model's inputs for one call, as new arrays that the model may overwrite."""
        names = blocks[0].tensors
        tensors = {name: np.concatenate([b.tensors[name] for b in blocks]) for name in names}
        return _reshaped(tensors, self._into) if self._into else tensors

    def unbatchify(self, outputs: Mapping[str, Any], blocks: Sequence[Block]) -> Mapping[str, Any]:
        """Return each output as an array or a list with an entry per item, in the blocks' order."""
        return _reshaped(outputs, self._back) if self._back else outputs


class Masked(Stack):
    """The `stack` batchifier of a table model, which batches items with different missing cells.

    An input that some of a batch's items lack is a masked array.
    """

    def __init__(self, options: Any, signature: Signature) -> None:
        super().__init__(options, signature)
        cells = [s for s in signature.inputs if s.nullable and not (s.model_shape or s.shape)]
        self._cells = {spec.name: DTYPES[spec.datatype] for spec in cells if not spec.optional}

    def _kind(self, block: Block) -> Hashable:
        return tuple([(n, a.shape[1:]) for n, a in block.tensors.items() if n not in self._cells])

    def batchify(self, blocks: Sequence[Block]) -> Tensors:
        tensors = {}
        for name in dict.fromkeys([*blocks[0].tensors, *self._cells]):
            arrays = [block.tensors[name] for block in blocks if name in block.tensors]
            if len(arrays) == len(blocks):
                tensors[name] = np.concatenate(arrays)
                continue
            gaps = np.repeat([name not in b.tensors for b in blocks], list(map(len, blocks)))
            values = np.zeros(len(gaps), self._cells[name])
            if arrays:
                values[~gaps] = np.concatenate(arrays)
            tensors[name] = np.ma.MaskedArray(values, gaps)
        return _reshaped(tensors, self._into) if self._into else tensors


class Whole(Stack):
    """The `none` batchifier, for a model with no batch axis. Each call is one item, as it came."""

    def batchify(self, blocks: Sequence[Block]) -> Tensors:
        return {name: array[0, ...] for name, array in super().batchify(blocks).items()}

    def unbatchify(self, outputs: Mapping[str, Any], blocks: Sequence[Block]) -> Mapping[str, Any]:
        return super().unbatchify({name: [value] for name, value in outputs.items()}, blocks)


class PadOptions(_options.Options, frozen=True):
    """The options of the `pad` batchifier."""

    values: Annotated[
        dict[str, Any], Meta(description="What each input is padded with. Default: 0")
    ] = {}
    mask: Annotated[
        str | None, Meta(description="An input to make here: 1 where there is data, 0 for padding")
    ] = None
    length_of: Annotated[
        str | None,
        Meta(description="The input that the mask and outputs follow. Default: the first padded"),
    ] = None
    trim: Annotated[
        tuple[str, ...] | None,
        Meta(description="The outputs to cut back. Default: all with an axis of any length"),
    ] = None


class Pad(Stack):
    """The `pad` batchifier, which pads axes of any length and batches items of similar length.

    Padding goes at the end of an axis. Outputs are cut back to each item's own length.
    """

    Options = PadOptions

    def __init__(self, options: PadOptions, signature: Signature) -> None:
        inputs = tuple(spec for spec in signature.inputs if spec.name != options.mask)
        super().__init__(options, structs.replace(signature, inputs=inputs))
        if self._into or self._back:
            raise InvalidConfig("a tensor with `reshape` cannot be padded; use stack", "batchifier")
        ragged = [spec for spec in inputs if -1 in spec.shape]
        if not ragged:
            raise InvalidConfig("no input has an axis of any length (-1); use stack", "batchifier")
        lead = _named(ragged, options.length_of, "length_of") if options.length_of else ragged[0]
        if lead.optional and lead.default is None:
            raise _bad("length_of", f"{lead.name} is optional; name an input that is required")
        self._free = {spec.name: _free_axes(spec) for spec in inputs}
        self._lead, self._axes = lead.name, self._free[lead.name]

        self._values = {spec.name: _zero(spec) for spec in inputs}
        for name, value in options.values.items():
            spec = _named(ragged, name, "values")
            try:
                self._values[name] = to_array(value, spec.datatype).reshape(())
            except (Misfit, ValueError) as error:
                raise _bad("values", f"{name} needs one {spec.datatype} value: {error}") from error

        self._mask = _named(signature.inputs, options.mask, "mask") if options.mask else None
        shape = (-1,) * len(self._axes)
        if self._mask and (self._mask.shape != shape or self._mask.datatype in TEXTS):
            raise _bad("mask", f"expected numbers of shape {list(shape)}, got {self._mask}")

        outputs = [spec for spec in signature.outputs if -1 in spec.shape]
        if options.trim is not None:
            outputs = [_named(outputs, name, "trim") for name in options.trim]
        self._trimmed = {spec.name: self._follows(spec) for spec in outputs}

    def batches(self, blocks: Sequence[Block], size: int, slack: int) -> Iterator[list[Block]]:
        groups: dict[Hashable, list[tuple[int, Block]]] = {}
        for block in blocks:
            sized = math.prod(self._lengths(block)), block
            groups.setdefault(self._kind(block), []).append(sized)
        for group in groups.values():
            run: list[Block] = []
            count = steps = 0
            longest = [0] * len(self._axes)
            for own, block in sorted(group, key=lambda pair: pair[0]):
                longest = list(map(max, longest, self._lengths(block)))
                if count * math.prod(longest) - steps > max(slack, steps // 16):
                    yield from split(run, size)
                    run, count, steps, longest = [], 0, 0, self._lengths(block)
                run.append(block)
                count += len(block)
                steps += own * len(block)
                if count >= size:
                    # Only what a full call leaves over can still be padded, and it is this block's.
                    count %= size
                    steps, longest = own * count, self._lengths(block)
            yield from split(run, size)

    def batchify(self, blocks: Sequence[Block]) -> Tensors:
        tensors = {
            name: _padded([block.tensors[name] for block in blocks], self._values[name])
            for name in blocks[0].tensors
        }
        if self._mask:
            dtype = DTYPES[self._mask.datatype]
            ones = [np.ones((len(block), *self._lengths(block)), dtype) for block in blocks]
            tensors[self._mask.name] = _padded(ones, np.zeros((), dtype))
        return tensors

    def unbatchify(self, outputs: Mapping[str, Any], blocks: Sequence[Block]) -> Mapping[str, Any]:
        lengths = [own for block in blocks for own in [self._lengths(block)] * len(block)]
        return {
            name: self._trim(name, column, lengths) if name in self._trimmed else column
            for name, column in outputs.items()
        }

    def _trim(self, name: str, column: Any, lengths: list[list[int]]) -> Any:
        if not isinstance(column, list | tuple):
            column = np.asarray(column)
            if not column.ndim:
                return column
        if len(column) != len(lengths):
            return column
        longest = [max(axis) for axis in zip(*lengths, strict=True)]
        follows = self._trimmed[name]
        rows = []
        for row, own in zip(column, lengths, strict=True):
            if row is not None:
                # A model that returns a list may have cut each entry itself.
                allowed = [longest] if isinstance(column, np.ndarray) else [longest, own]
                row = row if isinstance(row, np.ndarray) else _as_array(row)
                if not any(_has_lengths(row, follows, each) for each in allowed):
                    raise InvalidOutput(
                        f"shape {list(row.shape)} does not follow the length of {self._lead}, "
                        f"{longest}; list the outputs that do in batchifier.options.trim",
                        name,
                    )
                row = row[tuple(slice(None if a is None else own[a]) for a in follows)]
            rows.append(row)
        return rows

    def _kind(self, block: Block) -> Hashable:
        """Return a key that is equal for blocks that may be padded into one call."""
        # Padding must not mend an item that fails alone: one that is empty, or whose mask is
        # shorter than its tokens.
        lead = block.tensors[self._lead].shape[self._axes[0] + 1]
        shapes = [(name, array.shape[1:]) for name, array in block.tensors.items()]
        return tuple(
            (name, 0 in shape, *((shape[a] > lead) - (shape[a] < lead) for a in self._free[name]))
            for name, shape in shapes
        )

    def _lengths(self, block: Block) -> list[int]:
        shape = block.tensors[self._lead].shape
        return [shape[axis + 1] for axis in self._axes]

    def _follows(self, output: TensorSpec) -> list[int | None]:
        """Return, for each axis of an output, which of the item's lengths it has, if any."""
        free = _free_axes(output)
        if len(self._axes) not in (1, len(free)):
            raise _bad("trim", f"{output.name} does not have the axes of {self._lead}")
        return [
            free.index(axis) % len(self._axes) if axis in free else None
            for axis in range(len(output.shape))
        ]


BATCHIFIERS: dict[str, type[Stack]] = {"stack": Stack, "pad": Pad, "none": Whole}


def batchifier_options(choice: Choice) -> _options.Options:
    """Return a batchifier's checked options. Raise InvalidConfig for a bad name or option."""
    if choice.name not in BATCHIFIERS:
        known = ", ".join(BATCHIFIERS)
        raise InvalidConfig(f"unknown batchifier {choice.name!r}; expected {known}", "batchifier")
    kind = BATCHIFIERS[choice.name].Options
    return _options.parse_options(choice.options, kind, "batchifier.options")


def make_batchifier(choice: Choice, signature: Signature, takes_gaps: bool = False) -> Stack:
    """Create the batchifier that a config names, for a model with this signature."""
    options = batchifier_options(choice)
    kind = Masked if takes_gaps and choice.name == STACK.name else BATCHIFIERS[choice.name]
    return kind(options, signature)


def item_signature(config: VersionConfig) -> Signature:
    """Return the model's signature as an item or a translator sees it.

    That leaves out a mask that the `pad` batchifier makes.
    """
    return make_batchifier(config.batchifier or STACK, config.signature).signature


def split(blocks: Iterable[Block], size: int) -> Iterator[list[Block]]:
    """Yield the same items in order, in lists of blocks that hold at most `size` items."""
    run: list[Block] = []
    capacity = size
    for block in blocks:
        while len(block) > capacity:
            yield [*run, block.slice(0, capacity)]
            block, run, capacity = block.slice(capacity, len(block)), [], size
        run.append(block)
        capacity -= len(block)
        if not capacity:
            yield run
            run, capacity = [], size
    if run:
        yield run


def _reshaped(columns: Mapping[str, Any], changes: Mapping[str, tuple[Shape, Shape]]) -> Tensors:
    """Give the rows of some columns another shape. Each change is the old shape and the new."""
    reshaped = dict(columns)
    for name in changes.keys() & columns.keys():
        column, (old, new) = np.asarray(columns[name]), changes[name]
        got = column.shape[1:]
        if len(got) != len(old) or any(a not in (-1, b) for a, b in zip(old, got, strict=True)):
            raise InvalidOutput(f"expected shape {list(old)}, got {list(got)}", name)
        free = (length for axis, length in zip(old, got, strict=True) if axis == -1)
        reshaped[name] = column.reshape(len(column), *(next(free) if n == -1 else n for n in new))
    return reshaped


def _padded(arrays: Sequence[Array], value: Array) -> Array:
    shape = [max(axis) for axis in zip(*(array.shape[1:] for array in arrays), strict=True)]
    padded = np.full((sum(map(len, arrays)), *shape), value, arrays[0].dtype)
    start = 0
    for array in arrays:
        place = (slice(start, start + len(array)), *map(slice, array.shape[1:]))
        padded[place] = array
        start += len(array)
    return padded


def _as_array(row: Any) -> Array:
    # Nested lists stay Python objects, so that large integers are still exact when checked.
    return np.asarray(row) if hasattr(row, "__array__") else np.array(row, object)


def _has_lengths(row: Array, follows: list[int | None], lengths: list[int]) -> bool:
    return row.ndim == len(follows) and all(
        which is None or got == lengths[which]
        for got, which in zip(row.shape, follows, strict=True)
    )


def _zero(spec: TensorSpec) -> Array:
    return np.array(BLANKS.get(spec.datatype, 0), DTYPES[spec.datatype])


def _free_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, length in enumerate(spec.shape) if length == -1]


def _named(specs: Sequence[TensorSpec], name: str, option: str) -> TensorSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    raise _bad(option, f"expected {', '.join(s.name for s in specs) or 'none'}, got {name!r}")


def _bad(option: str, message: str) -> InvalidConfig:
    return InvalidConfig(message, f"batchifier.options.{option}")
