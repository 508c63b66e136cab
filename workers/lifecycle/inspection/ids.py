"""Keeps categories that may be ids or names out of a signature, which every caller can read."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import BatchlineError
from batchline.core.samples.sample import TrainingSample
from batchline.core.versions import Version
from workers.lifecycle.inspection.independence import Tried
from workers.lifecycle.inspection.reference import first_difference
from workers.lifecycle.inspection.tolerance import tolerance_for
from workers.lifecycle.loading import load_version
from workers.runtimes.tabular.features import MOST_CATEGORIES_SHOWN

# More categories than this are taken for ids, however often each occurs.
_MOST_COMMON_CATEGORIES = 1000
_COMMON_ROWS = 5


def without_ids(
    version: Version,
    declared: Signature,
    sample: TrainingSample,
    rows: Sequence[Tried],
    path: Path,
    device: str,
) -> Version:
    """Return the version without each such list that the answers to `rows` do not depend on.

    A list that was `declared` stays, and so does an ordered one.
    """
    # Only the other runtimes refuse an item whose answer would depend on a code that they lack.
    if not rows or version.config.runtime == "mlflow":
        return version
    own = {spec.model_name for spec in declared.inputs if spec.categories}
    for spec in version.config.signature.inputs:
        if spec.model_name not in own and _holds_ids(spec, sample):
            other = replace(
                version,
                config=replace(version.config, signature=_without(version.config.signature, spec)),
                inspection=replace(
                    version.inspection, caller_signature=_without(version.signature, spec)
                ),
            )
            version = other if _answers_alike(other, rows, path, device) else version
    return version


def _holds_ids(spec: TensorSpec, sample: TrainingSample) -> bool:
    if spec.ordered or len(spec.categories) <= MOST_CATEGORIES_SHOWN:
        return False
    profiles = sample.profiles.get(spec.name, ())
    common = any(p.distinct * _COMMON_ROWS <= p.count - p.missing for p in profiles)
    return not common or len(spec.categories) > _MOST_COMMON_CATEGORIES


def _without(signature: Signature, column: TensorSpec) -> Signature:
    inputs = [
        replace(spec, categories=(), dtype="category") if spec.name == column.name else spec
        for spec in signature.inputs
    ]
    return replace(signature, inputs=tuple(inputs))


def _answers_alike(version: Version, rows: Sequence[Tried], path: Path, device: str) -> bool:
    try:
        executor = load_version(version, path, device)
    except BatchlineError:
        return False
    tolerance = tolerance_for(version.config, device)
    for item, served in rows:
        (row,) = executor.run([item]).rows()
        if not isinstance(row, dict) or first_difference(version.signature, served, row, tolerance):
            return False
    return True
