"""Chooses the items whose answers are recorded: examples and training rows, or seeded inputs."""

import io
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice

import msgspec
import numpy as np

from batchline.core.data.checks import check_rows
from batchline.core.data.dummy_inputs import LONG, SHORT, dummy_item
from batchline.core.data.generation import generates
from batchline.core.data.items import Block
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, Array
from batchline.core.errors import InvalidConfig
from batchline.core.samples.matching import as_examples
from batchline.core.samples.sample import TrainingSample
from batchline.core.versions import Version
from batchline.store.queue.messages import pack
from workers.lifecycle.examples import example_items
from workers.lifecycle.inspection.odd_values import changed

_MAX_EXAMPLES = 16
_VARIATIONS = 16
# Of all the items together, compressed.
_MAX_BYTES = 4 * 2**20
# A seeded input repeats after this many values, so that a large one compresses. It is a prime.
_PERIOD = 1021
# Enough tokens to show a fault, with the runner-up of each to tell a fault from a near tie.
_MAX_TOKENS = 16
_GREEDY = {"temperature": 0.0, "repetition_penalty": 1.0, "logprobs": True, "top_logprobs": 2}


def candidates(version: Version, sample: TrainingSample | None) -> Iterator[list[Block]]:
    """Yield lists of single items, best first. The first that the model answers is recorded."""
    for items in _sources(version, sample):
        if version.constant_cost and items and _survived_odd_values(version):
            items += _variations(version, items)
        if fitting := _fitting(items):
            yield fitting


def _sources(version: Version, sample: TrainingSample | None) -> Iterator[list[Block]]:
    signature, inspection = version.signature, version.inspection
    examples = version.config.examples[:_MAX_EXAMPLES]
    if sample and not generates(signature):
        # It need not be what a translator takes.
        with suppress(InvalidConfig):
            examples += tuple(as_examples(sample, signature.inputs))
    items = [item for e in examples for item in example_items(signature, [e]).blocks]
    yield [*map(_greedy, items)] if generates(signature) else items
    translator = version.config.translator
    if translator and translator.name in ("image", "image-classification", "object-detection"):
        images = [{signature.inputs[0].name: _seeded_image(seed)} for seed in (0, 1)]
        yield [item for image in images for item in check_rows(signature, [image]).blocks]
    elif not inspection.runs_alone and not examples:
        # Its batching was tested on these, so they neither end its process nor hang it.
        for length, binary in ((SHORT, False), (LONG, False), (SHORT, True)):
            yield _dummies(version, (0, 1), length, binary)
    elif inspection.takes_dummy_inputs or not version.trusted:
        yield _dummies(version, (0,), SHORT, False)


def _greedy(item: Block) -> Block:
    tokens = min(item.parameters["max_new_tokens"], _MAX_TOKENS)
    return Block(item.indexes, item.tensors, item.parameters | _GREEDY | {"max_new_tokens": tokens})


def _dummies(version: Version, variants: tuple[int, ...], length: int, binary: bool) -> list[Block]:
    items = []
    for variant in variants:
        if item := dummy_item(version.signature, variant, length, binary=binary):
            tensors = {n: np.resize(a.flat[:_PERIOD], a.shape) for n, a in item.tensors.items()}
            items.append(Block(item.indexes, tensors, item.parameters))
    return items


def _seeded_image(seed: int) -> bytes:
    """Return a PNG of smooth patches of colour."""
    from PIL import Image

    patches = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(patches).resize((128, 96)).save(file, "PNG")
    return file.getvalue()


def _survived_odd_values(version: Version) -> bool:
    return not (version.inspection.runs_alone or version.inspection.keys_apart)


def _variations(version: Version, items: list[Block]) -> list[Block]:
    """Return copies of small items with their floats scaled, to reach more of a tree's leaves."""
    random = np.random.default_rng(0)

    def scaled(spec: TensorSpec, usual: Array) -> Array:
        if spec.datatype not in FLOATS or usual.size > _PERIOD:
            return usual
        sign = np.where(random.random(usual.shape) < 0.2, -1, 1)
        values = usual.astype(np.float64) * sign * 10 ** random.uniform(-1, 2, usual.shape)
        low, high = (
            -np.inf if spec.min is None else spec.min,
            np.inf if spec.max is None else spec.max,
        )
        return np.asarray(np.clip(values, low, high))

    copies = [changed(version.signature, i, scaled) for i in islice(cycle(items), _VARIATIONS)]
    return [copy for copy in copies if copy]


def _fitting(items: list[Block]) -> list[Block]:
    """Return the items that fit in the record, leaving out each that is too large."""
    kept, room = [], _MAX_BYTES
    for item in items:
        size = len(zlib.compress(msgspec.msgpack.encode([pack(item.tensors), item.parameters]), 1))
        if size <= room:
            kept.append(item)
            room -= size
    return kept
