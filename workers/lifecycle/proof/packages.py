"""Finds the Python and the packages that a model runs on, without importing any of them."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from batchline.core.config.version_config import VersionConfig
from workers.environments.environment import Environment
from workers.environments.needs import needs

# Every model's process gets these as the worker's own code needs them.
_SERVERS_OWN = {"batchline", "msgspec"}


@dataclass(frozen=True)
class Installed:
    """What is installed in an environment, or else in the worker, at one moment."""

    python: str
    # Each folder of packages, with the time at which it last gained or lost one.
    folders: tuple[tuple[str, int], ...]

    @classmethod
    def read(cls, environment: Environment | None) -> "Installed":
        if environment is None:
            return cls("{}.{}".format(*sys.version_info), _stamped(sys.path))
        [folder] = environment.python.parent.parent.glob("lib/python3.??/site-packages")
        return cls(folder.parent.name.removeprefix("python"), _stamped([str(folder)]))

    def release(self, name: str) -> str | None:
        """Return the release of a package, or None if it is not installed."""
        return _release(self.folders, name)

    def releases(self) -> dict[str, str]:
        """Return the release of every package, by its normalized name."""
        return {name: found for name in _modules(self.folders) if (found := self.release(name))}

    def providing(self, modules: Iterable[str]) -> dict[str, str]:
        """Return the release of each package that provides one of these top-level modules."""
        # Private modules are imported by their package's public ones, or by hooks at start-up.
        public = {module for module in modules if not module.startswith("_")}
        names = {name for name, own in _modules(self.folders).items() if own & public}
        return {n: release for n in sorted(names - _SERVERS_OWN) if (release := self.release(n))}

    def changes(self, python: str, packages: Mapping[str, str]) -> dict[str, str]:
        """Say, by name, how these differ from a recorded Python and packages."""
        pairs: dict[str, tuple[str, str | None]] = {"Python": (python, self.python)}
        pairs |= {name: (release, self.release(name)) for name, release in packages.items()}
        return {
            name: f"{name} {now} in place of {then}" if now else f"no {name} in place of {then}"
            for name, (then, now) in pairs.items()
            if now != then
        }


def needed_by(config: VersionConfig, packages: Mapping[str, str]) -> dict[str, str]:
    """Keep the packages of a version's runtime and translator, in any build such as `-gpu`.

    This tells them from the rest of what a worker's own process has imported.
    """
    names = [Requirement(text).name for text in needs(config, config.runtime or "", "")]
    return {
        name: release
        for name, release in packages.items()
        if name.removesuffix("-gpu").removesuffix("-cpu") in names
    }


def _stamped(folders: Iterable[str]) -> tuple[tuple[str, int], ...]:
    stamped = []
    for folder in folders:
        with suppress(OSError):
            stamped.append((folder, Path(folder).stat().st_mtime_ns))
    return tuple(stamped)


@lru_cache(maxsize=4096)
def _release(folders: tuple[tuple[str, int], ...], name: str) -> str | None:
    found = distributions(name=name, path=[folder for folder, _ in folders])
    return next((package.version for package in found if _is_whole(package)), None)


@lru_cache(maxsize=8)
def _modules(folders: tuple[tuple[str, int], ...]) -> dict[str, set[str]]:
    """Return the top-level modules of each package."""
    modules: dict[str, set[str]] = {}
    for package in filter(_is_whole, distributions(path=[folder for folder, _ in folders])):
        files = [line.partition(",")[0] for line in (package.read_text("RECORD") or "").split("\n")]
        own = {f.partition("/")[0].partition(".")[0] for f in files if f.endswith((".py", ".so"))}
        own |= set((package.read_text("top_level.txt") or "").split())
        modules.setdefault(canonicalize_name(package.name), own)
    return modules


def _is_whole(package: Distribution) -> bool:
    """Return False for the empty folder that an interrupted upgrade leaves."""
    return bool(package.read_text("METADATA") or package.read_text("PKG-INFO"))
