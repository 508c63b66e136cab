"""Finds the files on a disk that belong to a model's source."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from batchline.core.errors import InvalidConfig, TooLarge

# A file's name in the version, and where it lies now.
Files: TypeAlias = dict[str, Path]

_LITTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class SourceLimits:
    """The most bytes and files that a model's source may have."""

    max_bytes: int = 64 * 2**30
    max_files: int = 10_000

    def check(self, count: int, size: int) -> None:
        if count > self.max_files:
            raise TooLarge(f"the source has more than {self.max_files} files (BATCHLINE_MAX_FILES)")
        if size > self.max_bytes:
            raise TooLarge(
                f"the source is larger than {self.max_bytes} bytes (BATCHLINE_MAX_UNPACKED_BYTES)"
            )


def is_litter(name: str) -> bool:
    """Return whether a file is hidden, or was left behind by an editor, Python or a desktop."""
    return any(part.startswith(".") or part in _LITTER for part in name.split("/"))


def gather(paths: Sequence[Path], limits: SourceLimits) -> Files:
    """Return the files of one folder, or of several files and folders side by side."""
    files: Files = {}
    size = 0
    for path in paths:
        prefix = "" if len(paths) == 1 else f"{path.resolve().name}/"
        try:
            for name, file in _walk(path, prefix) if path.is_dir() else [(path.name, path)]:
                if not file.is_file():
                    raise InvalidConfig("no such file or folder; check the path", str(file))
                if name in files:
                    raise InvalidConfig(f"two files are named {name}")
                if not name.isprintable():
                    raise InvalidConfig(f"the name {name!a} is not printable UTF-8; rename it")
                files[name] = file.resolve()
                size += file.stat().st_size
                limits.check(len(files), size)
        except OSError as error:
            raise InvalidConfig(f"cannot be read: {error.strerror}", error.filename) from error
    if not files:
        raise InvalidConfig("the source has no files")
    return files


def link(files: Files, folder: Path) -> Path:
    """Fill `folder` with links to the files, which saves a copy of what may be several GB."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(file)
    return folder


def whole_digest(digests: Mapping[str, str]) -> str:
    """Return a version's SHA-256 from its files': that of the only one, or of their sorted list."""
    if len(digests) == 1:
        return next(iter(digests.values()))
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    return hashlib.sha256(listing.encode()).hexdigest()


def _walk(folder: Path, prefix: str, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    if folder.resolve() in above:
        raise InvalidConfig("a link leads back to a folder above it", str(folder))
    for path in sorted(folder.iterdir()):
        if is_litter(path.name):
            continue
        if path.is_dir():
            yield from _walk(path, f"{prefix}{path.name}/", (*above, folder.resolve()))
        else:
            yield prefix + path.name, path
