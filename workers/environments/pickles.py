"""Reads which release of scikit-learn saved a pickle, joblib or skops file, without loading it."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion
from packaging.version import Version as Release

SUFFIXES = (".pkl", ".pickle", ".joblib", ".skops")

_CHUNK_BYTES = 2**20
_MAX_PICKLE_BYTES = 2**32
_MAX_SCHEMA_BYTES = 2**29
_LZ4 = b"\x04\x22\x4d\x18"
# An estimator's state has this key. In a pickle, the opcodes that store it and that start a frame
# may follow; then comes the value, after its length or, in protocol 0, as a line.
_IN_PICKLE = re.compile(
    rb"_sklearn_version(?:\x94|q.|r.{4}|\np\d{1,12}\n)?(?:\x95.{8})?"
    rb"(?:(?:\x8c|X(?=.\0\0\0))(?P<length>.)\0{0,3}|V)(?P<release>\d[\w.+]{2,40})(?=.)",
    re.DOTALL,
)
_IN_SCHEMA = re.compile(
    rb'"_sklearn_version": ?\{[^{}]{0,300}?"content": ?"\\"(?P<release>\d[\w.+]{2,40})\\"'
)


def recorded_release(file: Path) -> Release | None:
    """Return the release in the file's first estimator, or None if there is none to be read.

    A damaged file is left for its runtime to explain.
    """
    skops = file.suffix.lower() == ".skops"
    pattern, most = (_IN_SCHEMA, _MAX_SCHEMA_BYTES) if skops else (_IN_PICKLE, _MAX_PICKLE_BYTES)
    window = b""
    with suppress(Exception):
        for chunk in _schema(file) if skops else _unpacked(file):
            window = window[-500:] + chunk
            # A match at the very end may be cut short, and is found again with the next chunk.
            for found in pattern.finditer(window):
                length = found.groupdict().get("length")
                text = found["release"][: length[0]] if length else found["release"]
                whole = len(text) == length[0] if length else found.end() < len(window) - 1
                with suppress(InvalidVersion):
                    if whole:
                        return Release(text.decode())
            if (most := most - len(chunk)) < 0:
                break
    return None


def is_lz4(file: Path) -> bool:
    """Return whether joblib needs the package lz4 to read this file."""
    return _start(file).startswith(_LZ4)


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(8)


def _schema(file: Path) -> Iterator[bytes]:
    with zipfile.ZipFile(file) as archive, archive.open("schema.json") as stream:
        yield from iter(partial(stream.read, _CHUNK_BYTES), b"")


def _unpacked(file: Path) -> Iterator[bytes]:
    """Yield a pickle's bytes, undoing any of joblib's compressions."""
    start = _start(file)
    if start.startswith(b"\x78"):
        yield from _inflated(file)
        return
    openers: dict[bytes, Callable[[Path], Any]] = {
        b"\x1f\x8b": gzip.open,
        b"BZh": bz2.open,
        b"\xfd7zXZ": lzma.open,
        b"\x5d\x00": lzma.open,
        _LZ4: _open_lz4,
        b"": partial(Path.open, mode="rb"),
    }
    with next(opener for magic, opener in openers.items() if start.startswith(magic))(file) as data:
        yield from iter(partial(data.read, _CHUNK_BYTES), b"")


def _inflated(file: Path) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    with file.open("rb") as stream:
        while not inflater.eof and (data := inflater.unconsumed_tail or stream.read(2**16)):
            yield inflater.decompress(data, _CHUNK_BYTES)
    yield inflater.flush()


def _open_lz4(file: Path) -> Any:
    # It would add much to an idle worker's memory.
    import pyarrow

    return pyarrow.input_stream(str(file), compression="lz4")
