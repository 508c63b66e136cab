"""Runs items on an instance, and keeps their outputs in a bounded form that can be stored."""

import hashlib
import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec
import numpy as np

from batchline.core.data.items import Block
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import FLOATS, TEXTS, Array, datatype_of, object_array
from batchline.core.samples.sample import TrainingSample
from batchline.store.queue.messages import PackedTensor, pack, unpack
from workers.lifecycle.examples import Runner
from workers.lifecycle.inspection.tolerance import beyond_rounding
from workers.lifecycle.proof.inputs import candidates

# An output with more numbers, or more bytes of text, is kept as a summary.
_MAX_NUMBERS = 3072
_MAX_TEXT_BYTES = 2**14
_MAX_OUTPUT_BYTES = 2**20
# To find random outputs, the items run this often, or at least twice within this time.
_RUNS, _RUNS_SECONDS = 8, 1.0


@dataclass(frozen=True)
class Output:
    """One output of one item. `values` is the tensor or, if that is large, a summary of it."""

    shape: tuple[int, ...]
    values: Array

    @property
    def is_float(self) -> bool:
        return datatype_of(self.values) in FLOATS


# An item's outputs by name, or the text of its error.
Answer: TypeAlias = dict[str, Output] | str


@dataclass(frozen=True)
class Answers:
    """Some items, each a block of one, with the outputs that they gave."""

    items: list[Block] = field(default_factory=list)
    outputs: list[dict[str, Output]] = field(default_factory=list)
    # How far each random output may stray. It is infinite for one that cannot be compared.
    noise: dict[str, float] = field(default_factory=dict)

    def updated(self, answers: Sequence[Answer]) -> "Answers":
        """Return these items with newer outputs. One that now fails keeps those that it has."""
        pairs = zip(self.outputs, answers, strict=True)
        outputs = [then if isinstance(now, str) else now for then, now in pairs]
        return Answers(self.items, outputs, self.noise)

    def encode(self) -> bytes:
        stored = [
            _StoredItem(
                pack(item.tensors),
                item.parameters,
                pack({name: output.values for name, output in outputs.items()}),
                {name: output.shape for name, output in outputs.items()},
            )
            for item, outputs in zip(self.items, self.outputs, strict=True)
        ]
        return zlib.compress(msgspec.msgpack.encode(_StoredAnswers(stored, self.noise)), 1)

    @classmethod
    def decode(cls, data: bytes | memoryview) -> "Answers":
        stored = msgspec.msgpack.decode(zlib.decompress(data), type=_StoredAnswers)
        items = [Block([0], unpack(item.inputs), item.parameters) for item in stored.items]
        outputs = [
            {name: Output(item.shapes[name], array) for name, array in unpack(item.outputs).items()}
            for item in stored.items
        ]
        return cls(items, outputs, stored.noise)


class _StoredItem(msgspec.Struct):
    inputs: list[PackedTensor]
    parameters: Parameters
    outputs: list[PackedTensor]
    shapes: dict[str, tuple[int, ...]]


class _StoredAnswers(msgspec.Struct):
    items: list[_StoredItem]
    noise: dict[str, float]


def ask(instance: Runner, items: Sequence[Block]) -> list[Answer]:
    """Run the items together, and return the answer to each."""
    # A model may write to its inputs.
    blocks = [
        Block([index], {name: a.copy() for name, a in item.tensors.items()}, item.parameters)
        for index, item in enumerate(items)
    ]
    return [
        {name: Output(array.shape, _summary(array)) for name, array in row.items()}
        if isinstance(row, dict)
        else str(row)
        for row in (instance.run(blocks).rows() if blocks else [])
    ]


def take_answers(
    instance: Runner, tolerance: float, sample: TrainingSample | None = None
) -> Answers:
    """Return the instance's answers to the best items that it takes, which may be none."""
    for items in candidates(instance.version, sample):
        stop_at = time.monotonic() + _RUNS_SECONDS
        runs = [ask(instance, items)]
        if all(isinstance(answer, str) for answer in runs[0]):
            continue
        while len(runs) < 2 or (len(runs) < _RUNS and time.monotonic() < stop_at):
            runs.append(ask(instance, items))
        answers, room = Answers(), _MAX_OUTPUT_BYTES
        for item, *repeats in zip(items, *runs, strict=True):
            if any(isinstance(answer, str) for answer in repeats):
                continue
            room -= sum(len(t.data) for t in pack({n: o.values for n, o in repeats[0].items()}))
            if room < 0:
                break
            answers.items.append(item)
            answers.outputs.append(repeats[0])
            for name in {name for answer in repeats for name in answer}:
                if noise := _noise([answer.get(name) for answer in repeats], tolerance):
                    answers.noise[name] = max(noise, answers.noise.get(name, 0))
        if answers.items:
            return answers
    return Answers()


def _noise(repeats: Sequence[Output | None], tolerance: float) -> float:
    """Return how far an output may stray, given its values in several runs. 0 is not random."""
    outputs = [output for output in repeats if output]
    if len(outputs) < len(repeats) or len({output.shape for output in outputs}) > 1:
        return math.inf
    first, *later = (output.values for output in outputs)
    differs = any(beyond_rounding(first, values, tolerance) for values in later)
    if not outputs[0].is_float:
        return math.inf if differs else 0
    values = np.array([first, *later], np.float64)
    with np.errstate(invalid="ignore"):
        steps = np.diff(values, axis=0)
    # A clock moves too little between runs to pass for noise, but only ever forwards.
    if len(outputs) == _RUNS and (steps >= 0).all() and (steps > 0).all(axis=0).any():
        return math.inf
    if not differs:
        return 0
    finite = np.isfinite(values)
    if (finite != finite[0]).any():
        return math.inf
    # Few runs show only a small part of the range.
    spread = np.ptp(np.where(finite, values, 0), axis=0).max()
    return float(spread) * (10 if len(outputs) == _RUNS else 100)


def _summary(array: Array) -> Array:
    """Return a small array as it is. Reduce a large one so that a change in it still shows."""
    if datatype_of(array) in TEXTS:
        data = msgspec.msgpack.encode(array.ravel().tolist())
        digest = f"a text with the digest {hashlib.sha256(data).hexdigest()[:32]}"
        return array if len(data) <= _MAX_TEXT_BYTES else object_array([digest], ())
    if array.size <= _MAX_NUMBERS:
        return array
    # The first, least and greatest value of each stretch, which rounding moves no more than any.
    flat, count = array.ravel(), _MAX_NUMBERS // 3
    starts = np.arange(count) * array.size // count
    with np.errstate(invalid="ignore"):
        least, greatest = np.minimum.reduceat(flat, starts), np.maximum.reduceat(flat, starts)
    return np.concatenate([flat[starts], least, greatest])
