"""Gathers the items on which candidates are checked: real rows, and made-up odd ones."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from batchline.core.data.batchifiers import split
from batchline.core.data.dummy_inputs import LONG, SHORT, dummy_item
from batchline.core.data.items import Block, join_alike
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, INTEGER_RANGES, Array, object_array
from batchline.core.errors import InvalidConfig
from batchline.core.samples.matching import as_examples
from batchline.core.samples.sample import TrainingSample
from batchline.core.versions import Version
from batchline.store.queue.messages import pack
from workers.lifecycle.examples import example_items
from workers.lifecycle.inspection.odd_values import Change, changed, extreme, missing, only
from workers.lifecycle.proof import inputs as proof_inputs
from workers.runtimes.contributions import EXPLAINED

DATA, EXAMPLES, SAMPLE = "the data", "the examples", "the training sample"
MADE_UP = "the made-up rows"

_MAX_SEEDS, _MAX_SEED_BYTES = 256, 8 * 2**20
# Of a wider model, only this many inputs, or elements of one, are changed one at a time.
_MAX_CHANGED = 100
_TEXTS = ("", " ", "a value that training never saw", "naïve café 東京 🙂", "many words " * 400)


@dataclass(frozen=True)
class CheckedRows:
    """Items from one source, each under the number by which a user would know it."""

    source: str
    blocks: Sequence[Block]
    # False for rows that say nothing of how large a loss is in use.
    real: bool
    # Whether the converter made them up.
    probing: bool = False

    def __len__(self) -> int:
        return sum(map(len, self.blocks))


def stored_rows(version: Version, sample: TrainingSample | None, own: bool) -> list[CheckedRows]:
    """Return the training rows and the examples. Those are real if they are the owner's `own`."""
    signature, found = version.signature, []
    # The sample need not be what a translator takes.
    with suppress(InvalidConfig):
        examples = as_examples(sample, signature.inputs) if sample else []
        found.append(CheckedRows(SAMPLE, example_items(signature, examples).blocks, True))
    blocks = example_items(signature, version.config.examples).blocks
    return [rows for rows in (*found, CheckedRows(EXAMPLES, blocks, own)) if len(rows)]


def ordinary_rows(version: Version) -> list[Block]:
    """Return made-up items with nothing odd in them, as a proof has."""
    items = [item for some in proof_inputs.candidates(version, None) for item in some]
    if version.inspection.takes_dummy_inputs:
        shapes = [(variant, (SHORT, LONG)[variant % 2]) for variant in range(2, 10)]
        items += filter(None, (dummy_item(version.signature, *each) for each in shapes))
    return items


def first_items(blocks: Iterable[Block]) -> list[Block]:
    """Return the first items, each in a block of its own, as many as a converter needs."""
    items: list[Block] = []
    size = 0
    for (item,) in split(blocks, 1):
        items.append(Block([len(items)], item.tensors, item.parameters))
        size += sum(len(tensor.data) for tensor in pack(item.tensors))
        if len(items) == _MAX_SEEDS or size > _MAX_SEED_BYTES:
            break
    return items


def odd_rows(version: Version, usual: Sequence[Block], device: str) -> list[Block]:
    """Return copies of some items with gaps, unseen categories, odd texts and extreme numbers."""
    signature = version.signature
    changes = [missing, _zero, extreme(1, device), extreme(-1, device), *map(_text, _TEXTS)]
    inputs = signature.inputs[:_MAX_CHANGED]
    if len(inputs) > 1:
        changes += [only(spec.name, change) for spec in inputs for change in changes]
    for spec in inputs:
        if len(spec.shape) == 1 and spec.datatype in FLOATS:
            places = range(min(spec.shape[0], _MAX_CHANGED))
            changes += [only(spec.name, _gap_at(place)) for place in places]
    copies = (changed(signature, item, change) for item in usual[:2] for change in changes)
    explained = usual[:16] if signature.on_request else ()
    return [*filter(None, copies), *(Block(b.indexes, b.tensors, EXPLAINED) for b in explained)]


def made_up(blocks: Iterable[Block], probing: bool = False) -> CheckedRows:
    return CheckedRows(MADE_UP, join_alike(renumbered(blocks)), False, probing)


def renumbered(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield the blocks with their items numbered from 0, in order."""
    start = 0
    for block in blocks:
        yield Block([*range(start, start + len(block))], block.tensors, block.parameters)
        start += len(block)


def count_distinct(blocks: Iterable[Block], enough: int) -> int:
    """Return how many different items there are, counting no further than `enough`."""
    seen = set()
    for (item,) in split(blocks, 1):
        seen.add(msgspec.msgpack.encode(pack(dict(sorted(item.tensors.items())))))
        if len(seen) == enough:
            break
    return len(seen)


def _zero(spec: TensorSpec, usual: Array) -> Array:
    is_number = spec.datatype in FLOATS or spec.datatype in INTEGER_RANGES
    return np.zeros_like(usual) if is_number else usual


def _text(text: str) -> Change:
    return lambda spec, usual: (
        object_array([text] * usual.size, usual.shape) if spec.datatype == "STRING" else usual
    )


def _gap_at(place: int) -> Change:
    return lambda _, usual: np.where(np.arange(len(usual)) == place, np.nan, usual)
