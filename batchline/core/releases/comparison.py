"""Compares a champion's and a challenger's results on the same items.

The measures are sums, so that those of several processes can be added up.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchline.core.data.generation import comparable, generates
from batchline.core.data.items import Block, Items
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import FLOATS, Array, Tensors
from batchline.core.data.values import to_plain
from batchline.core.errors import BatchlineError

CASE_FORMAT = 1
SIDES = ("champion", "challenger")
# How many single items a comparison lists, of each kind.
MAX_CASES = {"differing": 20, "failing": 5}
MAX_KEPT_BYTES = 256 * 2**10
# Latencies are counted in this many steps for each doubling, so a percentile is within 5%.
LATENCY_STEPS = 8

# A difference past this, like one with NaN or an infinity, would swamp the mean.
_MEASURABLE = 1e100
_SHOWN_OUTPUTS = 12
_SHOWN_VALUES = 16
_SHOWN_CHARACTERS = 300


class Sample(msgspec.Struct):
    """Holds some items of one request, under their indexes in it, with both versions' results."""

    request_id: str
    inputs: list[Block]
    champion: Items
    champion_seconds: float
    challenger: Items = msgspec.field(default_factory=lambda: Items(0))
    # None if no item fitted its signature, or if it got only part of the request.
    challenger_seconds: float | None = None


class Case(msgspec.Struct):
    """Shows one item of a comparison. Each side is its outputs as short texts, or its error."""

    request_id: str
    index: int
    champion: dict[str, str]
    challenger: dict[str, str] | str
    label_differs: bool = False
    largest_difference: float | None = None
    format: int = CASE_FORMAT


class RankedCase(NamedTuple):
    """An item that the comparison may list, unless others rank higher."""

    rank: float
    case: Case
    inputs: Block


class Evidence:
    """Adds up the measures of some samples, and picks the items that differ most.

    A key of `sums` is `measure` or `measure:detail`.
    """

    def __init__(self, signature: Signature, samples: Iterable[Sample], dropped: int = 0) -> None:
        self.sums: defaultdict[str, float] = defaultdict(float, dropped=dropped)
        self.peaks: defaultdict[str, float] = defaultdict(float)
        self.candidates: dict[str, list[RankedCase]] = {kind: [] for kind in MAX_CASES}
        self._label = label_output(signature)
        self._generates = generates(signature)
        for sample in samples:
            self._add(sample)

    def _add(self, sample: Sample) -> None:
        if sample.challenger_seconds is not None:
            seconds = sample.champion_seconds, sample.challenger_seconds
            for side, taken in zip(SIDES, seconds, strict=True):
                self.sums[f"{side}_ms:{latency_step(taken)}"] += 1
        results = _by_index(sample.champion), _by_index(sample.challenger)
        for block in sample.inputs:
            for at, index in enumerate(block.indexes):
                old, new = (side[index] for side in results)
                self.sums["items"] += 1
                for side, result in zip(SIDES, (old, new), strict=True):
                    if isinstance(result, BatchlineError):
                        self.sums[f"{side}_errors:{result.code}"] += 1
                if not isinstance(old, BatchlineError):
                    self._compare_item(sample.request_id, block.slice(at, at + 1), old, new)

    def _compare_item(
        self, request: str, item: Block, old: Tensors, new: Tensors | BatchlineError
    ) -> None:
        if isinstance(new, BatchlineError):
            kind, rank, label_differs, largest = "failing", 1.0, False, None
        else:
            if self._generates:
                old, new = comparable(old), comparable(new)
            label_differs = self._label_differs(old, new)
            gaps = [self._difference(name, array, new.get(name)) for name, array in old.items()]
            largest = max((gap for gap in gaps if gap and gap < math.inf), default=None)
            # Another label comes first, then what has no measure, then the largest difference.
            kind = "differing"
            rank = 1000 * label_differs + 500 * (math.inf in gaps) + math.log1p(largest or 0)
        listed = self.candidates[kind]
        if rank and (len(listed) < MAX_CASES[kind] or rank > listed[-1].rank):
            shown = _cut(f"{new.code}: {new}") if isinstance(new, BatchlineError) else _show(new)
            case = Case(request, item.indexes[0], _show(old), shown, label_differs, largest)
            listed.append(RankedCase(rank, case, item))
            listed.sort(key=lambda candidate: -candidate.rank)
            del listed[MAX_CASES[kind] :]

    def _label_differs(self, old: Tensors, new: Tensors) -> bool:
        spec = self._label
        if spec is None or spec.name not in old:
            return False
        differs = spec.name not in new or _label(spec, old[spec.name]) != _label(
            spec, new[spec.name]
        )
        self.sums["labelled"] += 1
        self.sums["agreed"] += not differs
        return differs

    def _difference(self, name: str, old: Array, new: Array | None) -> float:
        """Record and return one output's largest difference, which is infinite if not a number."""
        self.sums[f"compared:{name}"] += 1
        if new is None or new.shape != old.shape or _is_text(old) != _is_text(new):
            self.sums[f"unmeasured:{name}"] += 1
            return math.inf
        if _is_text(old):
            same = old.tolist() == new.tolist()
            self.sums[f"identical:{name}"] += same
            return 0 if same else math.inf
        with np.errstate(all="ignore"):
            first, second = old.astype(np.float64), new.astype(np.float64)
            equal = (first == second) | (np.isnan(first) & np.isnan(second))
            gaps = np.where(equal, 0, np.abs(first - second))
        if old.dtype.kind in "iu" and new.dtype.kind in "iu":
            # Large integers that differ can round to one float.
            gaps = np.maximum(gaps, old != new)
        largest = float(gaps.max(initial=0))
        if not largest < _MEASURABLE:
            self.sums[f"unmeasured:{name}"] += 1
            return math.inf
        self.sums[f"identical:{name}"] += not largest
        self.sums[f"measured:{name}"] += 1
        self.sums[f"difference:{name}"] += float(gaps.mean()) if largest else 0
        self.peaks[f"largest:{name}"] = max(self.peaks[f"largest:{name}"], largest)
        return largest


def label_output(signature: Signature) -> TensorSpec | None:
    """Return the output that seems to give an item's class, or None."""
    outputs = signature.outputs
    named = [spec for spec in outputs if spec.name in ("label", "labels")]
    single = [
        spec
        for spec in outputs
        if spec.shape in ((), (1,)) and spec.datatype not in FLOATS and not spec.optional
    ]
    scores = [
        spec
        for spec in outputs
        if spec.datatype in FLOATS
        and len(spec.shape) == 1
        and spec.shape[0] > 1
        and spec.name != "embedding"
    ]
    return next(iter(named + single + scores), None)


def latency_step(seconds: float) -> int:
    """Return the step in which a latency is counted."""
    return round(LATENCY_STEPS * math.log2(max(seconds, 1e-6) * 1000))


def percentile(steps: Mapping[str, float], share: float) -> float | None:
    """Return a percentile of latency in ms, from the counts of one side's `_ms` sums by step."""
    left = share * sum(steps.values())
    for step in sorted(steps, key=int):
        left -= steps[step]
        if left <= 0:
            return float(f"{2 ** (int(step) / LATENCY_STEPS):.3g}")
    return None


def size_of(blocks: Iterable[Block]) -> int:
    """Return about how many bytes the blocks' tensors hold."""
    return sum(
        array.nbytes + (sum(map(len, array.flat)) if _is_text(array) else 0)
        for block in blocks
        for array in block.tensors.values()
    )


def as_sent(item: Block) -> dict[str, Any] | None:
    """Return one item as the native API takes it, or None if it is too large to keep."""
    inputs = item.row(0) if size_of([item]) <= MAX_KEPT_BYTES else None
    return inputs and {
        "inputs": {name: to_plain(array) for name, array in inputs.items()},
        "parameters": item.parameters,
    }


def _by_index(results: Items) -> dict[int, Tensors | BatchlineError]:
    rows = {i: block.row(at) for block in results.blocks for at, i in enumerate(block.indexes)}
    return rows | results.errors


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "OUST"


def _label(spec: TensorSpec, array: Array) -> Hashable:
    """Return an output's label: the position of the highest score, or else its first value."""
    if spec.datatype in FLOATS and array.size > 1 and not _is_text(array):
        return int(array.astype(np.float64).argmax())
    return tuple(array.flat[:1].tolist())


def _show(outputs: Tensors) -> dict[str, str]:
    return {name: _text(outputs[name]) for name in list(outputs)[:_SHOWN_OUTPUTS]}


def _text(array: Array) -> str:
    values = array.flat[:_SHOWN_VALUES].tolist()
    words = [f"{value:.6g}" if isinstance(value, float) else _cut(value) for value in values]
    text = ", ".join(words + ["…"] * (array.size > _SHOWN_VALUES))
    return _cut(f"[{text}]" if array.ndim else text)


def _cut(value: object) -> str:
    if isinstance(value, bytes):
        return f"{len(value)} bytes"
    text = str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
