"""Undoes gzip and other encodings, so that the readers get a plain file, and text in UTF-8."""

import codecs
import gzip
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from batchline.core.errors import BadRequest, TooLarge
from inference.jobs.readers.rows import Reading

_BLOCK_BYTES = 2**20
_ADVICE = "set the option `encoding`, such as cp1252 or utf-16, or save it as UTF-8"


def starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def unzipped(path: Path, reading: Reading) -> Path:
    """Return the file itself or, if it is gzip, an unpacked copy."""
    if not starts_with(path, b"\x1f\x8b"):
        return path
    with gzip.open(path) as file:
        return _copy(_blocks(file), reading.scratch_file("unzipped"), reading)


def in_utf8(path: Path, reading: Reading) -> Path:
    """Return the file itself or, if the option `encoding` is given, a copy in UTF-8."""
    if not (encoding := reading.options.encoding):
        return path
    with path.open("rb") as file:
        texts = codecs.iterdecode(_blocks(file), encoding)
        try:
            return _copy(map(str.encode, texts), reading.scratch_file("utf-8"), reading)
        except UnicodeError as error:
            raise BadRequest(
                f"the file is not {encoding} text; correct the option `encoding` ({error})"
            ) from None


def not_utf8(path: Path) -> BadRequest:
    """Return the error for a file that is not UTF-8, with the first line that shows it."""
    with path.open(encoding="latin-1") as file:
        decode, line = codecs.getincrementaldecoder("utf-8")().decode, 1
        for text in iter(partial(file.readline, _BLOCK_BYTES), ""):
            try:
                decode(text.encode("latin-1"))
            except UnicodeError:
                break
            line += text.endswith("\n")
    return BadRequest(f"line {line} is not UTF-8 text; {_ADVICE}")


def _blocks(file: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    return iter(partial(file.read, _BLOCK_BYTES), b"")


def _copy(blocks: Iterable[bytes], target: Path, reading: Reading) -> Path:
    with target.open("wb") as copy:
        for block in blocks:
            if copy.tell() + len(block) > reading.max_unpacked_bytes:
                raise TooLarge(
                    f"the file unpacks to more than {reading.max_unpacked_bytes} bytes "
                    "(BATCHLINE_MAX_UNPACKED_BYTES)"
                )
            copy.write(block)
    return target
