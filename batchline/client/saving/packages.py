"""Finds the installed release behind a module, and records releases as an environment."""

import sys
from collections.abc import Iterable
from functools import cached_property
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from batchline.core.config.environment import EnvironmentConfig
from batchline.core.config.requirements import KNOWN_FRAMEWORKS, VARIANTS

_FRAMEWORKS = {module: name for name, module in KNOWN_FRAMEWORKS.items()}
# A model's process has these whatever its environment. The last two are the names that compiled
# parts of scikit-learn and CatBoost give themselves.
_PROVIDED = {*sys.stdlib_module_names, "batchline", "_loss", "_catboost"}


def environment_of(modules: Iterable[str], with_python: bool = False) -> EnvironmentConfig:
    """Return the releases that provide these modules here. Only a pickle needs `with_python`."""
    packages = Packages()
    pins = {pin for module in modules if (pin := packages.pin(module))}
    python = f"{sys.version_info.major}.{sys.version_info.minor}" if with_python else None
    return EnvironmentConfig(python, tuple(sorted(pins)))


class Packages:
    """Tells the modules that a server can install from those that only this machine has."""

    def __init__(self) -> None:
        self._pins: dict[str, str | None] = {}

    def is_local(self, module: str) -> bool:
        """Return whether a module is the notebook, a file beside it, or installed from a folder."""
        return module.partition(".")[0] not in _PROVIDED and not self.pin(module)

    def pin(self, module: str) -> str | None:
        """Return `name==release` for the package that a module is from, or None if it has none."""
        top = module.partition(".")[0]
        if top in _PROVIDED or top == "__main__":
            return None
        key = top if top in _FRAMEWORKS else module
        if key not in self._pins:
            self._pins[key] = _framework_pin(top) if top in _FRAMEWORKS else self._look_up(module)
        return self._pins[key]

    def _look_up(self, module: str) -> str | None:
        if module in sys.modules:
            file = getattr(sys.modules[module], "__file__", None)
        else:
            file = getattr(find_spec(module.partition(".")[0]), "origin", None)
        for package, folder, record in self._from_an_index if file else ():
            path = Path(str(file))
            if (
                path.is_relative_to(folder)
                and f"\n{path.relative_to(folder).as_posix()}," in record
            ):
                return _pin(package.metadata["Name"], package.version)
        return None

    @cached_property
    def _from_an_index(self) -> list[tuple[metadata.Distribution, Path, str]]:
        """Return each package that an index has, with its folder and its list of files.

        One that was installed from a folder or a repository records that address. So do conda's,
        which name the folder that they were built in.
        """
        return [
            (package, Path(str(package.locate_file(""))), f"\n{package.read_text('RECORD')}")
            for package in metadata.distributions()
            if not package.read_text("direct_url.json")
            or (package.read_text("INSTALLER") or "").strip() == "conda"
        ]


def _framework_pin(module: str) -> str:
    name = _FRAMEWORKS[module]
    builds = (build for build, usual in VARIANTS.items() if usual == name)
    installed = next((build for build in builds if any(metadata.distributions(name=build))), name)
    return _pin(installed, import_module(module).__version__)


def _pin(name: str, release: str) -> str:
    # A local label such as +cpu names a build that the server's index need not have.
    return f"{canonicalize_name(name)}=={Release(release).public}"
