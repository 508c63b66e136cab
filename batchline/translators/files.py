"""Finds and reads the small files beside a model, such as its config and its labels."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from batchline.core.config.options import parse_options
from batchline.core.errors import InvalidConfig

T = TypeVar("T")

MAX_FILE_BYTES = 256 * 2**20


def find_file(folder: Path, name: str) -> Path | None:
    """Return the file of this name that is nearest the top of a version's folder, or None."""
    if (folder / name).is_file():
        return folder / name
    # Folders such as 1_Pooling hold the config.json of one step, not the model's.
    found = [p for p in folder.rglob(name) if p.is_file() and not re.match(r"\d+_", p.parent.name)]
    depth = min((len(path.parts) for path in found), default=0)
    found = sorted(path for path in found if len(path.parts) == depth)
    if len(found) > 1:
        places = ", ".join(str(path.relative_to(folder)) for path in found)
        raise InvalidConfig(f"found several files, keep one: {places}", name)
    return found[0] if found else None


def inside(folder: Path, relative: str, place: str) -> Path:
    """Resolve a path from a config. Raise InvalidConfig unless it is in the version's folder."""
    path = Path(relative)
    if path.is_absolute() or ".." in path.parts or not (folder / path).exists():
        raise InvalidConfig(f"{relative!r} is not among the version's files", place)
    return folder / path


def read_text(path: Path) -> str:
    """Read a file as UTF-8, or as UTF-16 if it has that mark. Line endings become newlines."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidConfig(f"larger than {MAX_FILE_BYTES} bytes", path.name)
    with path.open("rb") as file:
        wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    try:
        return path.read_text("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise InvalidConfig("not UTF-8 text; save it as UTF-8", path.name) from error


def read_json(path: Path | None, kind: type[T], absent: Any = None) -> T:
    """Parse a JSON file as `kind`. If there is no file, parse `absent`, or else an empty object."""
    if path is None or not path.is_file():
        return parse_options({} if absent is None else absent, kind)
    try:
        # Python wrote these files, with its Infinity and its integers of any size.
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InvalidConfig(f"not valid JSON: {error}", path.name) from error
    try:
        return parse_options(data, kind)
    except InvalidConfig as error:
        raise InvalidConfig(str(error), path.name) from error
