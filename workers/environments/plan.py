"""Works out what a version needs, from its config and its files, and whether the worker has it."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings
from packaging.requirements import Requirement
from packaging.version import Version as Release

from batchline.core.config.environment import PYTHONS, EnvironmentConfig, Lock
from batchline.core.config.requirements import (
    KNOWN_FRAMEWORKS,
    check_trust,
    configured_requirements,
    exact_release,
    framework_of,
    needs_trust,
    without_credentials,
)
from batchline.core.config.runtime_kinds import choose_model
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import InvalidConfig
from registry.artifacts.version_files import list_files
from workers.environments.installed import CPU_BUILDS, why_unmet
from workers.environments.listing import Listing, read_listing
from workers.environments.needs import NEVER_INSTALLED, needs
from workers.environments.pythons import OWN_PYTHON
from workers.environments.resolution import Request
from workers.runtimes.tabular.releases import fits, saved_by

# For each runtime that fails on a GPU with the wrong build of its framework, the right one.
_GPU_BUILDS = {
    "onnx": "onnxruntime-gpu[cuda,cudnn]",
    "tensorflow": "tensorflow[and-cuda]",
    "xgboost": "xgboost",
}
_SAVED_SUFFIXES = (".pkl", ".pickle", ".joblib", ".skops", ".ubj")
# PyTorch's first format is a pickle, and reading all of one would take long.
_NOT_SAVED = re.compile(r"\.(py|pt|pth|ckpt)$|pytorch_model[^/]*\.bin$")
_MAX_SAVED_FILES = 200
# What it takes to read a file that starts so: joblib's lz4, and XGBoost's first binary format.
_READERS = {b"\x04\x22\x4d\x18": "lz4", b"binf": "xgboost<3.1"}


@dataclass(frozen=True)
class Plan:
    """What a version needs, and why the worker's own packages will not do."""

    request: Request
    # What the runtime, the config or a pickle needs and the worker lacks, in words.
    unmet: tuple[str, ...]
    # The same for what the artifact merely lists.
    unmet_listed: tuple[str, ...]
    # What was left out of the artifact's list, and why.
    notes: tuple[str, ...]
    # Whether the worker's release of a framework could give wrong answers from one of its files.
    unsafe_here: bool = False


def make_plan(
    config: VersionConfig, folder: Path, trusted: bool, device: str, found: Mapping[str, str]
) -> Plan:
    """Plan a version's environment.

    `found` holds the frameworks that a failed load asked for, each with its release or "".
    """
    check_trust(config, trusted)
    runtime, model = choose_model(config, files := list_files(folder))
    if runtime in ("pipeline", "remote", "gguf"):
        return Plan(Request(None, (), trusted), (), (), ())
    device = device if runtime in _GPU_BUILDS else "cpu"
    given = config.environment or EnvironmentConfig()
    configured = configured_requirements(config)
    own = [*map(Requirement, needs(config, runtime, model))]
    saved = [folder / file for file in _saved_files(files, runtime, model)]
    recorded = _recorded(saved, runtime, configured) | dict(found)
    if runtime in ("python", "mlflow"):
        saved = [file for file in saved if file.suffix.lower() in _SAVED_SUFFIXES]
    own += [Requirement(name) for name, release in recorded.items() if not release]
    own += [reader for reader in _readers(saved) if trusted or reader.name in KNOWN_FRAMEWORKS]
    unmet = _unmet("it needs", [*configured, *own], given.python, device)

    complete = given.python and given.requirements is not None
    listing = Listing() if complete else read_listing(folder, model)
    unsafe_here = False
    for name, release in recorded.items():
        if not release:
            continue
        exact, fitting = _requirements_for(name, Release(release))
        # If the config names another release, the runtime says whether that can serve the file.
        if any(_clash(each, exact) for each in configured):
            continue
        own.append(exact)
        if why := why_unmet(fitting, "cpu"):
            unsafe_here = True
            others = (reason for reason in unmet if not reason.endswith(why))
            unmet = (f"it was saved by {name} {release}, and the worker has {why}", *others)

    notes: list[str] = []
    listed = (
        [] if given.requirements is not None else _usable(listing, own, runtime, trusted, notes)
    )
    # Only a pickle, which can hold bytecode, is bound to the Python that made it.
    listed_python = listing.python if trusted and saved and not given.python else None
    if listed_python not in (None, *PYTHONS):
        notes.append(f"It was saved by Python {listed_python}, and runs on another.")
        listed_python = None
    requirements = _one_build_each([*configured, *listed], own, runtime, device)
    return Plan(
        Request(given.python or listed_python, requirements, trusted),
        unmet,
        _unmet("it lists", listed, listed_python, device),
        tuple(notes),
        unsafe_here,
    )


def request_for_releases(
    config: VersionConfig,
    folder: Path,
    trusted: bool,
    device: str,
    python: str,
    releases: Mapping[str, str],
) -> Request:
    """Return the request for packages that a version once ran on, with what its process needs.

    A package that is no known framework is installed if another requires it. Otherwise it needs
    trust, and the version must name it or the operator an index: it may be a private package, whose
    name on PyPI is a stranger's.
    """
    runtime, model = choose_model(config, list_files(folder))
    pins = [Requirement(f"{name}=={Release(r).public}") for name, r in sorted(releases.items())]
    asked = [*map(Requirement, make_plan(config, folder, trusted, device, {}).request.requirements)]
    named = {framework_of(each.name): each for each in asked}
    wanted = []
    for pin in pins:
        given = named.get(framework_of(pin.name))
        if not needs_trust(pin) or (trusted and (given or settings.BATCHLINE_PACKAGE_INDEX)):
            wanted.append(given if given and given.url else pin)
    own = map(Requirement, needs(config, runtime, model))
    requirements = _one_build_each(wanted, own, runtime, device)
    return Request(python, requirements, trusted, tuple(map(str, pins)))


def request_for_gpu(lock: Lock, runtime: str, trusted: bool) -> Request | None:
    """Return the request for a lock with its framework's GPU build, or None if it has that."""
    pins = [*map(Requirement, lock.packages)]
    if runtime not in _GPU_BUILDS:
        return None
    framework = framework_of(Requirement(_GPU_BUILDS[runtime]).name)
    if not any(pin.name in CPU_BUILDS and framework_of(pin.name) == framework for pin in pins):
        return None
    return Request(lock.python, _one_build_each(pins, (), runtime, "cuda"), trusted)


def _saved_files(files: list[str], runtime: str, model: str) -> list[str]:
    """Return the files that may record the release that saved them."""
    if runtime in ("python", "mlflow"):
        # People also name a pickle model.sav, model.bin or model.
        others_last = sorted(files, key=lambda file: not file.lower().endswith(_SAVED_SUFFIXES))
        return [file for file in others_last if not _NOT_SAVED.search(file)][:_MAX_SAVED_FILES]
    return [model] if runtime in ("sklearn", "xgboost") else []


def _recorded(saved: list[Path], runtime: str, configured: list[Requirement]) -> dict[str, str]:
    """Return the frameworks whose objects the files hold, each with its release or "".

    Raise InvalidConfig if no one release fits all the files, unless the config has chosen one.
    """
    chosen = {framework_of(each.name) for each in configured if exact_release(each)}
    recorded: dict[str, str] = {}
    sources: dict[str, str] = {}
    for file in saved:
        for name, release in saved_by(file).items():
            # A model's own code may never open the file.
            needed = release or (runtime == "sklearn" and name != "scikit-learn")
            earlier = recorded.get(name)
            if name == "numpy" or not needed or (earlier and fits(name, release, earlier)):
                continue
            if earlier and name not in chosen and not fits(name, earlier, release):
                raise InvalidConfig(
                    f"{sources[name]} was saved by {name} {earlier} and {file.name} by {release}, "
                    "and each can give wrong answers on the other's release; leave one out, or "
                    "name the release to use in environment.requirements"
                )
            recorded[name], sources[name] = release, file.name
    return recorded


def _readers(saved: list[Path]) -> Iterator[Requirement]:
    for file in saved:
        with file.open("rb") as stream:
            if reader := _READERS.get(stream.read(4)):
                yield Requirement(reader)


def _requirements_for(name: str, release: Release) -> tuple[Requirement, Requirement]:
    """Return what to install for a file that this release saved, and all that can serve it."""
    minor = f"{release.major}.{release.minor}"
    if name == "xgboost":
        return Requirement(f"{name}>={minor}"), Requirement(f"{name}>={minor}")
    return Requirement(f"{name}=={release}"), Requirement(f"{name}=={minor}.*")


def _clash(one: Requirement, other: Requirement) -> bool:
    """Return whether one requirement names a release that the other rules out."""
    return framework_of(one.name) == framework_of(other.name) and any(
        (release := exact_release(pin)) and not bound.specifier.contains(release, prereleases=True)
        for pin, bound in ((one, other), (other, one))
    )


def _usable(
    listing: Listing,
    own: list[Requirement],
    runtime: str,
    trusted: bool,
    notes: list[str],
) -> list[Requirement]:
    """Return the listed requirements that are to be installed, and add notes on the others."""
    imported = {each.name for each in own}
    if imported & {"scikit-learn", "xgboost", "lightgbm"}:
        imported |= {"scipy", "joblib"}
    # A private package's name may be a stranger's on another index.
    misdirected = listing.has_own_index and not settings.BATCHLINE_PACKAGE_INDEX
    usable, refused, unsuited = [], [], []
    for each in listing.requirements:
        framework, pinned = framework_of(each.name), exact_release(each)
        if framework == "mlflow-skinny" and listing.from_mlflow and runtime != "mlflow":
            continue
        if needs_trust(each) and (
            not trusted or (misdirected and framework not in KNOWN_FRAMEWORKS)
        ):
            refused.append(each)
        elif any(_clash(each, need) for need in own):
            unsuited.append(each)
            if trusted and each.name == "numpy" and pinned and pinned.major < 2:
                # An export names a release for each Python, and the marker says for which.
                nearest = Requirement("numpy<2")
                nearest.marker = each.marker
                usable.append(nearest)
        # A model without code cannot import the rest, such as the framework that trained it.
        elif trusted or framework in imported:
            usable.append(each)
    why_refused = "they are from another index" if trusted else "they need --trust-code"
    for left, why in (
        (refused, why_refused),
        (unsuited, "batchline or the model's file needs other releases"),
        (listing.ignored, "they are not requirements by name"),
    ):
        if left:
            shown = ", ".join(without_credentials(str(each)) for each in left[:10])
            more = f" and {len(left) - 10} more" if left[10:] else ""
            notes.append(f"Of what it lists, these were left out, since {why}: {shown}{more}.")
    return usable


def _unmet(
    verb: str, requirements: Iterable[Requirement], python: str | None, device: str
) -> tuple[str, ...]:
    reasons = [
        f"{verb} {without_credentials(str(each))}, and the worker has {why}"
        for each in requirements
        if each.name not in NEVER_INSTALLED and (why := why_unmet(each, device))
    ]
    if python not in (None, OWN_PYTHON):
        reasons.append(f"{verb} Python {python}, and the worker has {OWN_PYTHON}")
    return tuple(reasons)


def _one_build_each(
    wanted: list[Requirement], own: Iterable[Requirement], runtime: str, device: str
) -> tuple[str, ...]:
    """Join the version's requirements and batchline's, naming each framework by a single build."""
    builds = {framework_of(each.name): Requirement(each.name) for each in wanted}
    if device != "cpu" and runtime in _GPU_BUILDS:
        build = Requirement(_GPU_BUILDS[runtime])
        builds[framework_of(build.name)] = build
    elif sys.platform == "linux" and not wanted:
        # The usual build brings a CUDA library of several hundred MB.
        builds["xgboost"] = Requirement("xgboost-cpu")
    joined = set()
    for each in map(copy, (*wanted, *own)):
        if not each.url and (chosen := builds.get(framework_of(each.name))):
            each.name, each.extras = chosen.name, each.extras | chosen.extras
        joined.add(str(each))
    return tuple(sorted(joined))
