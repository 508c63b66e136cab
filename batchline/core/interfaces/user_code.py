"""Imports the Python files that ship with a version, as a private package."""

import sys
import uuid
import weakref
from importlib import import_module, machinery, util
from pathlib import Path
from types import CodeType
from typing import TypeVar

from batchline.core.errors import InvalidConfig

T = TypeVar("T")

# The package of each folder's latest load.
_packages: dict[Path, str] = {}


def begin_load(folder: Path, owner: object) -> None:
    """Make later imports read the folder afresh. They are dropped when `owner` is collected."""
    weakref.finalize(owner, _forget, folder, _new_package(folder))


def shipped_class(folder: Path, file: str, base: type[T]) -> type[T]:
    """Return the one subclass of `base` that `file` defines, or else imports from beside it."""
    if not (folder / file).is_file():
        raise InvalidConfig(f"the version has no {file}")
    package = _packages.get(folder) or _new_package(folder)
    try:
        module = import_module(f"{package}.{file.removesuffix('.py')}")
    except ModuleNotFoundError as error:
        name = error.name or "?"
        if (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py")):
            problem = f"import the files beside it relatively: from . import {name}"
            raise InvalidConfig(problem, file) from error
        raise
    shipped = {
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__.startswith(package)
        and issubclass(value, base)
    }
    own = {kind for kind in shipped if kind.__module__ == module.__name__} or shipped
    # A file may hold a base class beside the class that it means.
    found = own - {parent for kind in own for parent in kind.__mro__[1:]}
    if len(found) != 1:
        names = ", ".join(sorted(kind.__name__ for kind in found)) or "none"
        problem = f"expected one subclass of batchline.{base.__name__}, found {names}"
        raise InvalidConfig(problem, file)
    return found.pop()


class _UncachedLoader(machinery.SourceFileLoader):
    """Neither reads nor writes bytecode, since a version's files never change."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _new_package(folder: Path) -> str:
    root = folder.absolute()
    for place in {parent for file in root.rglob("*.py") for parent in file.parents}:
        if place.is_relative_to(root):
            sys.path_importer_cache[str(place)] = machinery.FileFinder(
                str(place),
                (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
                (_UncachedLoader, machinery.SOURCE_SUFFIXES),
            )
    package = _packages[folder] = f"_batchline_version_{uuid.uuid4().hex}"
    spec = machinery.ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [str(root)]
    sys.modules[package] = util.module_from_spec(spec)
    return package


def _forget(folder: Path, package: str) -> None:
    if _packages.get(folder) == package:
        del _packages[folder]
    for name in list(sys.modules):
        if name.startswith(package):
            del sys.modules[name]
