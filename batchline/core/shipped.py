"""Import the Python files that came with a version. Only for a version that is trusted."""

import hashlib
import sys
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import TypeVar

from batchline.core.errors import InvalidConfig

T = TypeVar("T")


def shipped_class(folder: Path, file: str, base: type[T]) -> type[T]:
    """The one subclass of `base` that `file` defines.

    The folder becomes a package with a private name, so its files import each other relatively
    and never meet another version's.
    """
    if not (folder / file).is_file():
        raise InvalidConfig(f"the version has no {file}")
    package = "_batchline_" + hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder.resolve())]
        sys.modules[package] = module_from_spec(spec)
        invalidate_caches()
    module = import_module(f"{package}.{Path(file).stem}")
    defined = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base)
        if value.__module__ == module.__name__
    }
    # A file may hold a base class of its own beside the class that it means.
    found = [kind for kind in defined if not any(kind in other.__mro__[1:] for other in defined)]
    if len(found) != 1:
        names = ", ".join(sorted(kind.__name__ for kind in found)) or "none"
        raise InvalidConfig(
            f"expected one subclass of batchline.{base.__name__}, found {names}", file
        )
    return found[0]
