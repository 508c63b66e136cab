"""Finds out by trials how large a table model's batches may be, and whether it explains itself."""

import time
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from batchline.core.config.version_config import Batching, Default
from batchline.core.data.dummy_inputs import dummy_item
from batchline.core.data.items import Block
from batchline.core.data.signature import TensorSpec
from batchline.core.versions import TABLE_RUNTIMES, Version
from workers.execution.executor import Executor
from workers.runtimes.contributions import CONTRIBUTIONS, Explaining

# The first sizes keep the trial of a very slow model short.
_SIZES = (4, 16, 64, 256, 1024, 4096)
_BATCH_SECONDS = 0.5
# ONNX also runs networks, whose callers would wait for a long batch and gain little from it.
_ONNX_BATCH_SECONDS = 0.002
_ONNX_BATCH_BYTES = 2**20
_QUEUED_BATCHES = 16
# Every web process holds every signature, and a vectorizer can make a million columns.
_MOST_NEW_NAMES = 1000


def complete_table_model(executor: Executor, examples: Sequence[Block]) -> Version:
    """Return the version with a table model's default batching and its `contributions`."""
    version = executor.version
    item = examples[0] if examples else dummy_item(version.signature)
    if not (version.config.runtime in TABLE_RUNTIMES and version.constant_cost and item):
        return version
    batching = _default_batching(executor, item)
    signature = replace(version.signature, on_request=_contributions(executor, item))
    return replace(
        version,
        config=replace(version.config, batching=batching),
        inspection=replace(version.inspection, caller_signature=signature),
    )


def onnx_batching(executor: Executor, examples: Sequence[Block], device: str) -> Batching:
    """Return the version's batching, with larger defaults for a quick ONNX model on a CPU."""
    version = executor.version
    fits = version.config.runtime == "onnx" and version.constant_cost and device == "cpu"
    item = fits and (examples[0] if examples else dummy_item(version.signature))
    return _default_batching(executor, item) if item else version.config.batching


def _default_batching(executor: Executor, item: Block) -> Batching:
    """Raise the limits that the config leaves open, to the largest batch that runs briefly."""
    batching = executor.version.config.batching
    if isinstance(batching.max_items, Default):
        batching = replace(batching, max_items=_largest_brief_batch(executor, item))
    if isinstance(batching.max_queued_items, Default):
        queued = max(int(batching.max_queued_items), _QUEUED_BATCHES * batching.max_items)
        batching = replace(batching, max_queued_items=queued)
    return batching


def _largest_brief_batch(executor: Executor, item: Block) -> int:
    largest = int(Default.MAX_ITEMS)
    sizes: Sequence[int] = _SIZES
    seconds = _BATCH_SECONDS
    if executor.version.config.runtime not in TABLE_RUNTIMES:
        item_bytes = sum([array.nbytes for array in item.tensors.values()])
        sizes = [size for size in _SIZES if size * item_bytes <= _ONNX_BATCH_BYTES]
        seconds = _ONNX_BATCH_SECONDS
    for size in sizes:
        tensors = {name: np.repeat(array, size, axis=0) for name, array in item.tensors.items()}
        started, cpu = time.monotonic(), time.process_time()
        try:
            executor.runtime.predict(executor.model_inputs([Block([*range(size)], tensors)]))
        except Exception:
            break
        # A busy machine stretches the first, and threads multiply the second.
        if min(time.monotonic() - started, time.process_time() - cpu) > seconds:
            break
        largest = max(largest, size)
    return largest


def _contributions(executor: Executor, item: Block) -> tuple[TensorSpec, ...]:
    runtime, outputs = executor.runtime, executor.version.signature.outputs
    if not isinstance(runtime, Explaining) or any(s.name == CONTRIBUTIONS for s in outputs):
        return ()
    try:
        if (names := runtime.contributing_columns()) is None:
            return ()
        shape = runtime.contributions(executor.model_inputs([item])).shape[1:]
    except Exception:
        # The libraries explain most models but not all, such as those with linear leaves.
        return ()
    # The caller knows the inputs by the signature's names.
    renamed = {s.model_name: s.name for s in executor.version.config.signature.inputs}
    first = executor.version.signature.inputs[0]
    if not names and first.shape == (shape[-1] - 1,):
        names = first.columns
    columns = [renamed.get(name, name) for name in names]
    if len(columns) != shape[-1] - 1:
        columns = [f"x{position}" for position in range(shape[-1] - 1)]
    bias = "bias"
    while bias in columns:
        bias += "_"
    columns.append(bias)
    if len(columns) > max(_MOST_NEW_NAMES, len(executor.version.signature.inputs) + 1):
        columns = []
    classes = next((s.classes for s in outputs if shape[:-1] == (len(s.classes),)), ())
    return (TensorSpec(CONTRIBUTIONS, "FP64", shape, columns=tuple(columns), classes=classes),)
