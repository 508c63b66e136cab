"""Compares requirements with the packages that the worker itself has."""

import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from batchline.core.config.requirements import VARIANTS, framework_of

# The builds of frameworks that cannot use a GPU.
CPU_BUILDS = frozenset({"onnxruntime", "tensorflow-cpu", "xgboost-cpu"})
# Each of these folders has its package's release in its name.
_AT_START = [each for folder in sys.path for each in Path(folder).glob("*.dist-info")]


def changed_since_start() -> bool:
    """Return whether a package was upgraded or removed under this process, which may hold it."""
    return not all(each.exists() for each in _AT_START)


def installed_pins() -> list[str]:
    """Return the worker's packages as `name==release`, except those that no index would have."""
    found = (distribution.metadata for distribution in metadata.distributions())
    pins = (f"{each['Name']}=={each['Version']}" for each in found)
    return [pin for pin in pins if re.fullmatch(r"[a-zA-Z][\w.-]*==\d+(\.\d+)*", pin, re.ASCII)]


def why_unmet(requirement: Requirement, device: str) -> str:
    """Return what the worker has in place of a requirement, or "" if it meets it."""
    if requirement.marker and not requirement.marker.evaluate():
        return ""
    found = next(_builds(requirement.name, device), None)
    if found is None or requirement.url:
        return f"no {requirement.name}"
    if not requirement.specifier.contains(found.version, prereleases=True):
        return f"{canonicalize_name(found.name)} {found.version}"
    for extra in requirement.extras:
        for inner in map(Requirement, found.requires or ()):
            marker, inner.marker, inner.extras = inner.marker, None, set()
            inner.name = canonicalize_name(inner.name)
            if marker and marker.evaluate({"extra": extra}) and (why := why_unmet(inner, device)):
                return why
    return ""


def _builds(name: str, device: str) -> Iterator[metadata.Distribution]:
    """Yield the installed builds of a package that can stand in for it on this device."""
    usual = framework_of(name)
    names = [name, usual, *(variant for variant in VARIANTS if VARIANTS[variant] == usual)]
    for each in names:
        if device == "cpu" or each not in CPU_BUILDS:
            yield from metadata.distributions(name=each)
