"""Tells two answers that differ from two that were only rounded differently."""

import numpy as np

from batchline.core.config.version_config import VersionConfig
from batchline.core.data.tensors import FLOATS, Array, datatype_of
from batchline.core.versions import TABLE_RUNTIMES
from workers.lifecycle.examples import difference


def tolerance_for(config: VersionConfig, device: str) -> float:
    """Return how far rounding can move an output, as a share of its largest value."""
    signature, options = config.signature, config.runtime_options
    if options.get("computes_in") == "int8":
        # Another processor or release moves some values to the next of only 256 steps.
        return 0.15
    # A table's column may be stored in half precision, but its model does not compute in it.
    specs = signature.outputs + (() if config.runtime in TABLE_RUNTIMES else signature.inputs)
    halves = (options.get("precision") or options.get("computes_in")) in ("fp16", "bf16") or any(
        spec.datatype in ("FP16", "BF16") for spec in specs
    )
    # A batch's size chooses the kernel, and so the rounding. GPUs multiply FP32 in 19 bits.
    return 5e-2 if halves else 1e-4 if device == "cpu" else 5e-3


def beyond_rounding(expected: Array | None, got: Array | None, tolerance: float) -> str:
    """Describe the first difference that rounding does not explain, or return "" for none."""
    if expected is not None and got is not None and datatype_of(expected) in FLOATS:
        # Rounding errors follow the largest value, not each element.
        wide = expected.astype(np.float64)
        scale = max(np.abs(wide[np.isfinite(wide)]).max(initial=0), 0.1)
        if not difference(wide / scale, got.astype(np.float64) / scale, tolerance):
            return ""
    return difference(expected, got, tolerance / 10)
