"""Runs a version's examples, and compares what comes out with what they expect."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec
import numpy as np

from batchline.core.config.version_config import Example
from batchline.core.data.checks import check_rows
from batchline.core.data.items import Block, Items
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import FLOATS, Array, Misfit, Tensors, datatype_of
from batchline.core.data.values import to_array
from batchline.core.errors import InvalidConfig
from batchline.core.versions import Version

# Stands where a key's id does, in the queues' shares.
EXAMPLES_KEY = "examples"
INFERRED_INPUTS = "The inputs were inferred from the examples; declare them to change them."


class Runner(Protocol):
    """Anything that runs a version's items: an executor, or an object that passes them to one."""

    version: Version

    def run(self, blocks: Sequence[Block], /) -> Items: ...


def examples_digest(examples: Sequence[Example]) -> str:
    """Return a short digest that changes when the examples do."""
    return hashlib.sha256(msgspec.json.encode(examples)).hexdigest()[:16]


def rounded_inputs(examples: Sequence[Example], names: Iterable[str]) -> list[str]:
    """Return the inputs for which an example has a number that FP32 cannot hold to the unit."""
    return [
        name
        for name in names
        if any(
            (np.abs(to_array(value, "FP64")) >= 2**24).any()
            for example in examples
            if (value := example.inputs.get(name)) is not None
        )
    ]


def check_examples(executor: Runner, examples: Sequence[Example]) -> None:
    """Raise BatchlineError, naming the example, unless each one runs and gives its outputs."""
    for index, example in enumerate(examples):
        run_example(executor, example, f"examples[{index}]")


def run_example(executor: Runner, example: Example, place: str) -> tuple[Block, Tensors]:
    """Run an example alone and check its outputs. Return it as an item, with those outputs."""
    signature = executor.version.signature
    item = example_item(signature, example, place)
    outputs = executor.run([item]).rows()[0]
    if not isinstance(outputs, dict):
        raise InvalidConfig(f"the example failed: {outputs}", place)
    specs = {spec.name: spec for spec in signature.outputs}
    for name, value in example.outputs.items():
        try:
            if name not in specs:
                raise Misfit(f"unknown output; expected {', '.join(specs)}")
            expected = None if value is None else specs[name].fit(value)
            if found := difference(expected, outputs.get(name), example.tolerance):
                raise Misfit(f"{found} (tolerance {example.tolerance})")
        except Misfit as error:
            raise InvalidConfig(str(error), f"{place}.outputs.{name}") from None
    return item, outputs


def example_items(signature: Signature, examples: Sequence[Example]) -> Items:
    return check_rows(signature, [e.inputs for e in examples], [e.parameters for e in examples])


def example_item(signature: Signature, example: Example, place: str) -> Block:
    """Return an example as a checked item. Raise InvalidConfig at `place` if it is invalid."""
    items = example_items(signature, [example])
    for error in items.errors.values():
        path = error.path or ""
        inside = path if path.startswith("parameters.") else f"inputs.{path}"
        raise InvalidConfig(error.message, f"{place}.{inside}")
    return items.blocks[0]


def difference(expected: Array | None, got: Array | None, tolerance: float) -> str:
    """Describe the first difference between two arrays, or return "" if there is none.

    Floats may differ by `tolerance`, times their size where that is above 1.
    """
    if expected is None or got is None:
        wanted, came = ("nothing" if side is None else "a value" for side in (expected, got))
        return "" if expected is got else f"expected {wanted}, got {came}"
    if expected.shape != got.shape:
        return f"expected shape {list(expected.shape)}, got {list(got.shape)}"
    same = np.asarray(expected == got)
    if datatype_of(expected) in FLOATS:
        left, right = expected.astype(np.float64), got.astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            near = np.abs(left - right) <= tolerance * np.maximum(np.abs(left), 1)
        same = same | (near & np.isfinite(left)) | (np.isnan(left) & np.isnan(right))
    if same.all():
        return ""
    at = np.unravel_index(np.argmin(same), same.shape)
    where = f" at {[int(index) for index in at]}" if at else ""
    return f"expected {expected[at]!s:.80}{where}, got {got[at]!s:.80}"
