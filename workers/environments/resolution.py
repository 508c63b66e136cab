"""Resolves what a version asks for to a lock."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from django.conf import settings

from batchline.core.config.environment import PYTHONS, Lock
from batchline.core.config.requirements import SAFE_SKOPS, without_credentials
from batchline.core.system.disk import replace_text
from workers.environments import uv
from workers.environments.building import is_built
from workers.environments.folders import building_is_off, key_of, place
from workers.environments.installed import installed_pins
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
    solve = partial(_solve, request, installed_pins(), steps)
    failures = []
    for python in pythons:
        try:
            return solve(python, None)
        except uv.NoSolution as error:
            failures.append(error)
    if request.trusted and "building from source is disabled" in failures[0].message:
        return solve(pythons[0], find_python(pythons[0], steps))
    raise failures[0]


def _solve(
    request: Request, preferred: list[str], steps: Steps, python: str, source_python: Path | None
) -> Lock:
    constraints = [*request.constraints, *([] if request.trusted else [str(SAFE_SKOPS)])]
    return uv.compile_lock(
        python, request.requirements, constraints, preferred, source_python, steps
    )
