"""Resolves what a version asks for to a lock."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec
from django.conf import settings
from packaging.requirements import Requirement

from batchline.core.config.environment import PYTHONS, Lock
from batchline.core.config.requirements import SAFE_SKOPS, exact_release, without_credentials
from batchline.core.system.disk import replace_text
from workers.environments import uv
from workers.environments.building import is_built
from workers.environments.folders import building_is_off, key_of, place
from workers.environments.installed import installed_pins
from workers.environments.needs import ceilings
from workers.environments.pythons import OWN_PYTHON, find_python
from workers.environments.steps import Steps


class Request(msgspec.Struct, frozen=True):
    """What to resolve. With no `python`, it is the nearest to the worker's that has the wheels."""

    python: str | None
    requirements: tuple[str, ...]
    # Without trust, no package is built from source.
    trusted: bool
    # Bounds on packages, which apply only to those that something requires.
    constraints: tuple[str, ...] = ()


def resolve(request: Request, steps: Steps) -> Lock:
    """Return a lock that meets the request, or raise BatchlineError with the cause.

    An equal request gets the same lock for as long as its environment is on this machine. That
    takes no network, and a new release on the index causes no second build.
    """
    memo = place("resolved", key_of(request))
    with suppress(FileNotFoundError, msgspec.DecodeError):
        if is_built(lock := msgspec.json.decode(memo.read_bytes(), type=Lock)):
            return lock
    if not settings.BATCHLINE_BUILD:
        raise building_is_off()
    steps.say(f"resolving {_shown(request.requirements)}")
    lock = _first_solution(request, steps)
    steps.say(f"resolved to Python {lock.python} with {_shown(lock.packages)}")
    replace_text(memo, msgspec.json.encode(lock).decode(), 0o644)
    return lock


def _shown(requirements: tuple[str, ...]) -> str:
    return ", ".join(map(without_credentials, requirements))


def _first_solution(request: Request, steps: Steps) -> Lock:
    """Try wheels alone on each Python, and then, with trust, source packages."""
    own = PYTHONS.index(OWN_PYTHON)
    pythons = [request.python] if request.python else [*PYTHONS[own::-1], *PYTHONS[own + 1 :]]
    constraints = [*request.constraints, *([] if request.trusted else [str(SAFE_SKOPS)])]
    preferred = installed_pins()
    failures: list[uv.NoSolution] = []
    # Locks that meet the request, and break a ceiling that it leaves no room for.
    doubtful: list[Lock] = []

    def solve(python: str, source_python: Path | None = None) -> Lock | None:
        wanted = [*request.requirements]
        try:
            while True:
                lock = uv.compile_lock(python, wanted, constraints, preferred, source_python, steps)
                if not (broken := [c for c in _broken_ceilings(request, lock) if c not in wanted]):
                    return lock
                doubtful.append(lock)
                wanted += broken
        except uv.NoSolution as error:
            failures.append(error)
            return None

    lock = next(filter(None, chain(map(solve, pythons), doubtful)), None)
    if not lock and request.trusted and "building from source is disabled" in str(failures[0]):
        failures.clear()
        lock = solve(pythons[0], find_python(pythons[0], steps)) or next(iter(doubtful), None)
    if not lock:
        raise failures[0]
    return lock


def _broken_ceilings(request: Request, lock: Lock) -> Iterator[str]:
    """Yield what a lock's old releases need without saying so, unless the request pins another."""
    pinned = {each.name for each in map(Requirement, request.requirements) if exact_release(each)}
    locked = {each.name: exact_release(each) for each in map(Requirement, lock.packages)}
    for limit in map(Requirement, ceilings(lock.packages)):
        release = locked.get(limit.name)
        if limit.name not in pinned and not (release and release in limit.specifier):
            yield str(limit)
