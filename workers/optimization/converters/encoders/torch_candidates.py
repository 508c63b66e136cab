"""Offers the ways to serve a PyTorch model: exported to ONNX, compiled, and in half precision."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch
from msgspec.structs import replace

from batchline.core.errors import summarize
from workers.optimization.converters.encoders.onnx_candidates import OnnxCandidates
from workers.optimization.interface import Candidate, Converted, Original, Unfit

# Returns the lengths of the inputs' open axes for each CUDA graph, or raises Unfit.
Lengths = Callable[[], Sequence[tuple[int, ...]]]

_HALVES = ("fp16", "bf16")
_CPU_LISTING = Path("/proc/cpuinfo")
# What Linux calls a processor's own instructions for each, on x86 and on ARM.
_CPU_FLAGS = {"fp16": {"avx512_fp16", "asimdhp"}, "bf16": {"avx512_bf16", "amx_bf16", "bf16"}}
# A graph saves the time of launching kernels, which a larger batch hardly notices.
_GRAPH_ITEMS, _MAX_GRAPH_TOKENS = (1, 2, 4, 8, 16, 32, 64), 4096


def torch_candidates(
    original: Original, export: Callable[[Path], None], weights: Collection[str], lengths: Lengths
) -> Iterator[Candidate]:
    """Yield the candidates, the exact ones first. `export` writes the model as an ONNX file.

    `weights` are the files that this file replaces.
    """
    ways = OnnxCandidates(original, _exported_once(original, export), weights)
    found = [ways.plain(), *ways.variants()]
    found.append(Candidate("compiled", partial(_write, original, None, lengths)))
    for precision in _HALVES:
        found.append(Candidate(precision, partial(_write, original, precision, None), True))
        if original.device != "cpu":
            write = partial(_write, original, precision, lengths)
            found.append(Candidate(f"compiled-{precision}", write, True))
    yield from sorted(found, key=lambda candidate: candidate.lossy)


def _exported_once(original: Original, export: Callable[[Path], None]) -> Callable[[], Any]:
    """Return a function that reads the exported model. The first call exports it, or fails to."""

    @cache
    def attempt() -> "TemporaryDirectory[str] | str":
        if (precision := original.version.config.runtime_options.get("precision")) in _HALVES:
            return f"it runs in {precision.upper()}; optimize a version that has no `precision`"
        folder = TemporaryDirectory()
        try:
            export(Path(folder.name, "model.onnx"))
        except Unfit as error:
            return str(error)
        except Exception as error:
            # The exporter is given no row, so it can quote none.
            return f"PyTorch cannot export it to ONNX: {_first_cause(error)}"
        return folder

    def read() -> onnx.ModelProto:
        if isinstance(outcome := attempt(), str):
            raise Unfit(outcome)
        return onnx.load(Path(outcome.name, "model.onnx"))

    return read


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return re.sub(r"\x1b\[[\d;]*m", "", summarize(error, 300).splitlines()[0])


def _write(
    original: Original, precision: str | None, lengths: Lengths | None, folder: Path
) -> Converted:
    """Write the original's own files, with options that set a precision, compile it, or both."""
    config = original.version.config
    options, notes = dict(config.runtime_options), []
    if precision:
        _check_precision(precision, original.device)
        options["precision"] = precision
    if lengths:
        if original.device == "cpu":
            raise Unfit("CUDA graphs need a GPU")
        options["cuda_graphs"] = shapes = _graph_shapes(original, lengths())
        notes.append(f"Each load compiles it, and records {len(shapes)} CUDA graphs.")
    if options == config.runtime_options:
        raise Unfit("it runs that way already")
    original.copy_files(folder)
    return Converted(replace(config, runtime_options=options), tuple(notes))


def _check_precision(precision: str, device: str) -> None:
    if device == "cpu":
        flags = _CPU_LISTING.read_text().split() if _CPU_LISTING.exists() else ()
        if _CPU_FLAGS[precision].isdisjoint(flags):
            raise Unfit(
                f"this CPU lists no {precision.upper()} instructions, so it would be slower"
            )
    elif precision == "bf16" and torch.cuda.get_device_capability(device) < (8, 0):
        raise Unfit("this GPU has no BF16 instructions; they came with compute capability 8.0")


def _graph_shapes(original: Original, lengths: Sequence[tuple[int, ...]]) -> list[list[int]]:
    version = original.version
    if version.whole_tensors or version.axis_in_doubt:
        raise Unfit("CUDA graphs need a batch axis")
    counts = sorted({min(count, version.max_items) for count in _GRAPH_ITEMS})
    return [
        [count, *own]
        for count, own in product(counts, lengths)
        if count == 1 or len(own) != 1 or count * own[0] <= _MAX_GRAPH_TOKENS
    ]


def usual_lengths(original: Original) -> list[tuple[int, ...]]:
    """Return the lengths of the open axes, for a model that cannot be padded to a graph's shape."""
    found = {
        tuple(
            length
            for axis, length in zip(
                spec.model_shape, batch[spec.model_name].shape[1:], strict=False
            )
            if axis == -1
        )
        for spec in original.version.config.signature.inputs
        for batch in original.batches
        if -1 in spec.model_shape and spec.model_name in batch
    }
    if len(found) > 1:
        raise Unfit("its items have many shapes, and a CUDA graph has one")
    return list(found) or [()]
