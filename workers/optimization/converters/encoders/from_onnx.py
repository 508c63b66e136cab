"""Converts a version of the `onnx` runtime, whose graph ONNX Runtime optimizes at each load."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, cast

import onnx

from workers.optimization.converters.encoders.onnx_candidates import OnnxCandidates
from workers.optimization.converters.encoders.probing import probes
from workers.optimization.interface import Candidate, Original, Unfit
from workers.runtimes.base import BuiltIn
from workers.runtimes.onnx.graph import external_files, read_model

__all__ = ["candidates", "probes"]


def candidates(original: Original) -> Iterator[Candidate]:
    if precision := original.version.config.runtime_options.get("computes_in"):
        raise Unfit(f"it computes in {precision.upper()} already")
    name = cast(BuiltIn, original.executor.runtime).model
    file = original.folder / name
    beside = (posixpath.join(posixpath.dirname(name), f) for f in external_files(read_model(file)))
    replaces = {name, *map(posixpath.normpath, beside)}
    ways = OnnxCandidates(original, lambda: onnx.load(file, format="protobuf"), replaces)
    yield from ways.variants()
    yield Candidate("onnx-bf16", _no_bf16, lossy=True)


def _no_bf16(_: Path) -> NoReturn:
    raise Unfit("ONNX Runtime has no converter to BF16")
