"""Reads which releases of its libraries saved a model, without loading it or running its code."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from batchline.core.errors import InvalidConfig

_CHUNK_BYTES = 2**20
# More than the longest match, so that none is lost between two chunks.
_OVERLAP_BYTES = 2**14
# A file is unpacked only this far, so that a small one cannot take minutes.
_FREE_BYTES, _MAX_RATIO = 2**28, 50

# By a file's first two bytes. joblib's default, zlib, has no `open`.
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZ": bz2.open,
    b"\xfd7": lzma.open,
    b"]\x00": lzma.open,
}
# The start of a pickle, of a skops schema, and of XGBoost's JSON and UBJSON.
_MODEL = re.compile(rb"\x80[\x02-\x05]|c[\w.]+\n|\{.{0,16}(__class__|learner|Config)", re.DOTALL)
_RELEASE = rb"(\d+\.\d+(?:\.\d+)?(?:(?:a|b|rc|\.dev|\.post)\d+)?)"
_SKLEARN = (
    re.compile(rb"_sklearn_version[^\"].{0,20}?[\x00\x03-\x10V]" + _RELEASE, re.DOTALL),
    re.compile(rb'_sklearn_version": *\{[^}]{0,12000}?"content": *"\\"' + _RELEASE),
)
_XGBOOST_JSON = re.compile(rb'"version": *\[\s*(\d+),\s*(\d+),\s*(\d+)\s*\]\s*\}')
_XGBOOST_UBJSON = re.compile(rb"version\[#L(?:\x00|\\u0000){7}\x03i(.)i(.)i(.)\}", re.DOTALL)
# What shows that a file holds a library's objects.
_MARKS = {
    "scikit-learn": b"sklearn.",
    "xgboost": b"xgboost.core",
    "lightgbm": b"lightgbm.basic",
    "numpy": b"numpy._core",
}
_MODULES = {"scikit-learn": "sklearn", "xgboost": "xgboost"}


def saved_by(file: Path) -> dict[str, str]:
    """Return the libraries whose objects a pickle, a skops file or an XGBoost file holds.

    Each has its release, or "" if the file records none. numpy is listed, as "2", only if numpy 2
    saved it. Any other file gives nothing, and a damaged one what precedes the damage.
    """
    found: dict[str, str] = {}
    with suppress(OSError, EOFError, BadZipFile, RuntimeError, zlib.error, lzma.LZMAError):
        chunks = _chunks(file)
        if not _MODEL.match(first := next(chunks, b"")):
            return found
        data, budget = b"", _FREE_BYTES + _MAX_RATIO * file.stat().st_size
        for chunk in chain([first], chunks):
            data = data[-_OVERLAP_BYTES:] + chunk
            for library, mark in _MARKS.items():
                if library not in found and mark in data:
                    found[library] = "2" if library == "numpy" else ""
            # A match that the end of the last chunk cut short is made again, whole.
            found |= _recorded(data)
            if (budget := budget - len(chunk)) < 0:
                break
    return found


def fits(library: str, saved: str, installed: str) -> bool:
    """Return whether a library's installed release is sure to run another's model rightly."""
    if not saved or library not in _MODULES:
        return True
    then, now = ([int(n) for n in re.findall(r"\d+", at)[:2]] for at in (saved, installed))
    # XGBoost reads what older releases saved. It reads newer ones too, but gives wrong answers.
    return then <= now if library == "xgboost" else then == now


def check_file(file: Path) -> None:
    """Raise InvalidConfig if the file was saved by a release that this process does not fit."""
    for library, saved in saved_by(file).items():
        check_release(library, saved)


def check_release(library: str, saved: str) -> None:
    """Raise InvalidConfig, naming both releases, unless the installed one fits the saved one."""
    if saved and library in _MODULES:
        here = import_module(_MODULES[library]).__version__
        if not fits(library, saved, here):
            raise InvalidConfig(
                f"the model was saved by {library} {saved} and would run on {here}, where its "
                "answers can be wrong; it needs "
                f'`environment: {{requirements: ["{library}=={saved}"]}}`'
            )


def _recorded(data: bytes) -> dict[str, str]:
    releases = {}
    if match := _SKLEARN[0].search(data) or _SKLEARN[1].search(data):
        releases["scikit-learn"] = match[1].decode()
    if match := _XGBOOST_UBJSON.search(data):
        releases["xgboost"] = ".".join(str(ord(part)) for part in match.groups())
    elif match := _XGBOOST_JSON.search(data):
        releases["xgboost"] = b".".join(match.groups()).decode()
    return releases


def _chunks(file: Path) -> Iterator[bytes]:
    """Yield the file's content unpacked. Of a skops file, that is its schema and its boosters."""
    with file.open("rb") as packed:
        start = packed.read(2)
        packed.seek(0)
        if start == b"PK":
            yield from _skops_chunks(ZipFile(packed))
        elif start[:1] == b"x":
            inflater = zlib.decompressobj()
            while not inflater.eof and (data := inflater.unconsumed_tail or packed.read(2**16)):
                yield inflater.decompress(data, _CHUNK_BYTES)
            yield inflater.flush()
        else:
            stream = _OPENERS[start](packed) if start in _OPENERS else packed
            yield from iter(partial(stream.read, _CHUNK_BYTES), b"")


def _skops_chunks(archive: ZipFile) -> Iterator[bytes]:
    if "schema.json" not in archive.namelist():
        return
    members = [archive.getinfo("schema.json")]
    members += [member for member in archive.infolist() if member.filename.endswith(".bin")]
    for member in members:
        with archive.open(member) as stream:
            yield from iter(partial(stream.read, _CHUNK_BYTES), b"")
