"""Compares the answers that a version serves with those of the model's own library."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchline.core.data.dummy_inputs import dummy_item
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Misfit, Tensors
from batchline.core.errors import InvalidConfig
from workers.execution.executor import Executor
from workers.lifecycle.inspection.independence import Tried
from workers.lifecycle.inspection.tolerance import beyond_rounding, tolerance_for
from workers.runtimes.base import Reference

_MAX_ITEMS = 8


def check_against(
    reference: Reference, executor: Executor, examples: Sequence[Tried], device: str
) -> None:
    """Raise InvalidConfig if an example, or else a dummy input, is served with another answer."""
    version = executor.version
    tolerance = tolerance_for(version.config, device)
    for item, served in examples[:_MAX_ITEMS] or _answered_dummies(executor):
        answer = reference.answer(item.row(0), item.parameters)
        if found := first_difference(version.signature, answer, served, tolerance):
            raise InvalidConfig(
                f"the output {found[0]!r} would not be what {reference.name} gives: {found[1]}"
            )


def first_difference(
    signature: Signature, answer: Mapping[str, Any], served: Tensors, tolerance: float
) -> tuple[str, str] | None:
    """Return the first served output that is not the library's `answer`, and how it differs."""
    for spec in signature.outputs:
        if spec.name in answer:
            try:
                expected = spec.fit(answer[spec.name])
                found = beyond_rounding(expected, served.get(spec.name), tolerance)
            except Misfit as error:
                found = str(error)
            if found:
                return spec.name, found
    return None


def _answered_dummies(executor: Executor) -> list[Tried]:
    """Return the dummy items that the model takes, with their outputs."""
    items = [dummy_item(executor.version.signature, variant) for variant in (0, 1)]
    answered = [(item, executor.run([item]).rows()[0]) for item in items if item]
    return [(item, row) for item, row in answered if isinstance(row, dict)]
