"""Reads the Python and the packages that an artifact's requirements.txt or MLflow files list."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from batchline.core.config.environment import MAX_REQUIREMENTS
from batchline.core.config.options import error_text
from batchline.core.config.requirements import (
    exact_release,
    framework_of,
    parse_requirement,
    without_credentials,
)
from batchline.core.config.version_config import read_yaml
from batchline.core.errors import InvalidConfig, TooLarge
from registry.sources.overlay import read_text

T = TypeVar("T")

_MAX_FILES = 20
_MAX_BYTES = 4 * 2**20
# The key under which each of MLflow's flavours records its framework's release.
_FLAVOUR_KEYS = {
    "sklearn_version": "scikit-learn",
    "xgb_version": "xgboost",
    "lgb_version": "lightgbm",
    "catboost_version": "catboost",
    "pytorch_version": "torch",
}
# An option that says where packages come from.
_OWN_INDEX = re.compile(r"-i|-f|--(extra-)?index-url|--find-links|--no-index")


class _MlModel(msgspec.Struct):
    flavors: dict[str, dict[str, Any]] = {}


class _CondaFile(msgspec.Struct):
    dependencies: list[str | dict[str, list[str]]] = []


@dataclass
class Listing:
    """What an artifact lists. `ignored` holds the lines that name no package, such as options."""

    python: str | None = None
    requirements: list[Requirement] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    from_mlflow: bool = False
    # Whether its packages were meant to come from an index that it names.
    has_own_index: bool = False


def read_listing(folder: Path, model: str) -> Listing:
    """Read the lists beside the model's file or, if there are none, at the top of its folder."""
    folder = folder.resolve()
    listing = Listing()
    beside = (folder / model).parent
    if not any((beside / name).is_file() for name in ("requirements.txt", "MLmodel")):
        beside = folder
    listing.from_mlflow = (beside / "MLmodel").is_file()
    if (beside / "requirements.txt").is_file():
        _add_lines(listing, ["-r requirements.txt"], beside, folder, set())
    elif listing.from_mlflow and (beside / "conda.yaml").is_file():
        parts = _read(beside / "conda.yaml", _CondaFile).dependencies
        lines = [line for part in parts if isinstance(part, dict) for line in part.get("pip", ())]
        _add_lines(listing, lines, beside, folder, set())
    if listing.from_mlflow:
        _add_flavours(listing, _read(beside / "MLmodel", _MlModel))
    return listing


def _add_flavours(listing: Listing, model: _MlModel) -> None:
    recorded = model.flavors.get("python_function", {}).get("python_version")
    if python := re.match(r"3\.\d{1,2}", str(recorded)):
        listing.python = python[0]
    pinned = {framework_of(each.name) for each in listing.requirements if exact_release(each)}
    for flavour in model.flavors.values():
        for key, name in _FLAVOUR_KEYS.items():
            if key in flavour and name not in pinned:
                _add(listing, f"{name}=={flavour[key]}")


def _add_lines(listing: Listing, lines: list[str], here: Path, top: Path, seen: set[Path]) -> None:
    """Add the lines of a requirements file, and of the version's files that it includes."""
    for line in lines:
        text = re.split(r"(?:^|\s)#|\s--hash\b", line, maxsplit=1)[0].strip()
        included = re.fullmatch(r"(?:-r|--requirement)[ =]*([\w./ -]{1,200})", text)
        file = (here / included[1]).resolve() if included else None
        if file and file.is_relative_to(top) and file.is_file() and len(seen) < _MAX_FILES:
            if file not in seen:
                seen.add(file)
                inner = re.sub(r"\\\r?\n", "", _text(file)).splitlines()
                _add_lines(listing, inner, file.parent, top, seen)
        elif text:
            listing.has_own_index |= bool(_OWN_INDEX.match(text))
            _add(listing, text)


def _add(listing: Listing, text: str) -> None:
    if len(listing.requirements) + len(listing.ignored) >= MAX_REQUIREMENTS:
        raise TooLarge(f"it lists more than {MAX_REQUIREMENTS:,} requirements", "requirements.txt")
    try:
        requirement = parse_requirement(text, "requirements.txt")
    except InvalidConfig:
        requirement = None
    if requirement is None or requirement.name.endswith(("-whl", "-tar-gz", "-zip")):
        listing.ignored.append(without_credentials(text[:500])[:100])
        return
    # `pip freeze` in a conda environment writes the folder that each package was built in.
    if requirement.url and requirement.url.startswith("file:"):
        listing.ignored.append(text[:100])
        return
    # A build such as 2.1.0+cu118 is on its makers' own index.
    if (release := exact_release(requirement)) and release.local:
        requirement.specifier = SpecifierSet(f"=={release.public}")
    listing.requirements.append(requirement)


def _read(file: Path, kind: type[T]) -> T:
    try:
        return msgspec.convert(read_yaml(_text(file), file.name), kind)
    except msgspec.ValidationError as error:
        raise InvalidConfig(f"cannot be read: {error_text(error)}", file.name) from error


def _text(file: Path) -> str:
    if file.stat().st_size > _MAX_BYTES:
        raise TooLarge(f"larger than {_MAX_BYTES:,} bytes", file.name)
    try:
        return read_text(file, file.name)
    except InvalidConfig:
        # Only a comment can be other than ASCII.
        return file.read_text("latin-1")
