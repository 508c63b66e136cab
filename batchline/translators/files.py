"""The small files that lie beside a model: its config, its labels, its preprocessing."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from batchline.core.config.options import parse_options
from batchline.core.errors import InvalidConfig

T = TypeVar("T")

MAX_FILE_BYTES = 256 * 2**20


def find_file(folder: Path, name: str) -> Path | None:
    """The file of this name that lies least deep in a version's folder."""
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
    """A path that a config gave, which may not leave the version's folder."""
    path = Path(relative)
    if path.is_absolute() or ".." in path.parts or not (folder / path).exists():
        raise InvalidConfig(f"{relative!r} is not among the version's files", place)
    return folder / path


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its mark, with any line ending as a newline."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidConfig(f"larger than {MAX_FILE_BYTES} bytes", path.name)
    with path.open("rb") as file:
        wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    try:
        return path.read_text("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise InvalidConfig("not UTF-8 text; save it as UTF-8", path.name) from error


def read_json(path: Path | None, kind: type[T], absent: Any = None) -> T:
    """A JSON file as `kind`, which is made from `absent` or from no keys if there is no file."""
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
