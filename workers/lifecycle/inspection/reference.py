"""Compares the answers that a version serves with those of the model's own library."""

from collections.abc import Sequence

from batchline.core.data.tensors import Misfit
from batchline.core.errors import InvalidConfig
from workers.execution.executor import Executor
from workers.lifecycle.dummy_inputs import dummy_item
from workers.lifecycle.inspection.independence import Tried
from workers.lifecycle.inspection.tolerance import beyond_rounding, tolerance_for
from workers.runtimes.base import Reference

_MAX_ITEMS = 8


def check_against(
    reference: Reference, executor: Executor, examples: Sequence[Tried], device: str
) -> None:
    """Raise InvalidConfig if an example, or else a dummy input, is served with another answer."""
    version = executor.version
    specs = {spec.name: spec for spec in version.signature.outputs}
    tolerance = tolerance_for(version.config, device)
    for item, served in examples[:_MAX_ITEMS] or _answered_dummies(executor):
        for name, value in reference.answer(item.row(0), item.parameters).items():
            if name not in specs:
                continue
            try:
                found = beyond_rounding(specs[name].fit(value), served.get(name), tolerance)
            except Misfit as error:
                found = str(error)
            if found:
                raise InvalidConfig(
                    f"the output {name!r} would not be what {reference.name} gives: {found}"
                )


def _answered_dummies(executor: Executor) -> list[Tried]:
    """Return the dummy items that the model takes, with their outputs."""
    items = [dummy_item(executor.version.signature, variant) for variant in (0, 1)]
    answered = [(item, executor.run([item]).rows()[0]) for item in items if item]
    return [(item, row) for item, row in answered if isinstance(row, dict)]
