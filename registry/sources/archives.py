"""Unpacks a zip or tar archive safely: plain files only, inside one folder, up to a limit."""

import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from tqdm import tqdm

from batchline.codecs.files.source_files import SourceLimits, is_litter
from batchline.codecs.files.unpacking import UNPACKING_ERRORS
from batchline.core.errors import InvalidConfig
from registry.sources.files import MAX_DEPTH

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Folders and hidden files are not kept, but going through them takes time too.
_ENTRIES_A_FILE = 10
_MAX_HEADER_BYTES = 2**20


@dataclass(frozen=True)
class _ArchiveMember:
    name: str
    size: int
    # None for a folder.
    open: Callable[[], Any] | None


def is_archive(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def unpack(name: str, archive: Path, folder: Path, limits: SourceLimits, progress: bool) -> None:
    """Unpack `archive` into `folder`, checking the limits before each file is written."""
    entries = _zip_entries if name.lower().endswith(".zip") else _tar_entries
    kept = size = 0
    folder.mkdir()
    bar = tqdm(desc="unpacking", unit="B", unit_scale=True, delay=1, disable=not progress)
    try:
        with bar, archive.open("rb") as stream:
            for seen, entry in enumerate(entries(stream), 1):
                path = _inner_path(entry.name)
                keep = entry.open is not None and not is_litter(path)
                kept, size = kept + keep, size + entry.size
                limits.check(max(kept, seen // _ENTRIES_A_FILE), size)
                if entry.open and keep:
                    _write(entry.open, folder, path)
                bar.update(entry.size)
    except InvalidConfig as error:
        raise InvalidConfig(error.message, name) from None
    except UNPACKING_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
        raise InvalidConfig(f"cannot be unpacked: {cause}", name) from error


def _zip_entries(stream: IO[bytes]) -> Iterator[_ArchiveMember]:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist():
            if stat.S_IFMT(info.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                raise _not_a_file(info.filename)
            if info.flag_bits & 1:
                raise InvalidConfig("it is encrypted; pack it without a password")
            is_folder = info.filename.endswith(("/", "\\"))
            # zipfile reads no more than the size that an entry declares.
            opener = None if is_folder else partial(archive.open, info)
            yield _ArchiveMember(info.filename, info.file_size, opener)


class _TarHeader(tarfile.TarInfo):
    """A tar header with a size limit. tarfile would read an extended header of any size."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if not self.isreg() and self.size > _MAX_HEADER_BYTES:
            raise InvalidConfig(f"it has a header larger than {_MAX_HEADER_BYTES} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _tar_entries(stream: IO[bytes]) -> Iterator[_ArchiveMember]:
    with tarfile.open(fileobj=stream, tarinfo=_TarHeader) as archive:
        for info in archive:
            if not (info.isreg() or info.isdir()) or info.size < 0:
                raise _not_a_file(info.name)
            opener = partial(archive.extractfile, info) if info.isreg() else None
            yield _ArchiveMember(info.name, info.size, opener)
        # tarfile takes a damaged header for the end, and stops short of gzip's checksum.
        if archive.fileobj.read(_MAX_HEADER_BYTES).strip(b"\0"):
            raise tarfile.ReadError("a header is damaged")


def _inner_path(name: str) -> str:
    # Windows paths know both separators, and some zip tools write either.
    written = PureWindowsPath(name)
    if written.anchor or ".." in written.parts:
        raise InvalidConfig(f"the path {name[:200]!a} leads outside the archive")
    if len(written.parts) > MAX_DEPTH:
        raise InvalidConfig(f"the path {name[:200]!a} is more than {MAX_DEPTH} folders deep")
    return "/".join(written.parts)


def _write(opener: Callable[[], Any], folder: Path, path: str) -> None:
    try:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with opener() as source, (folder / path).open("xb") as target:
            shutil.copyfileobj(source, target, 2**20)
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise InvalidConfig(f"two entries claim the path {path[:200]!a}") from None


def _not_a_file(name: str) -> InvalidConfig:
    return InvalidConfig(f"{name[:200]!a} is a link or a device; only plain files are unpacked")
