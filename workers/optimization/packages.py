"""Installs a converter's packages beside a version's own, which stay as they are."""

from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version as Release

from batchline.core.config.environment import Lock
from batchline.core.config.requirements import framework_of
from batchline.core.errors import BatchlineError
from workers.environments.building import open_environment
from workers.environments.environment import Environment
from workers.environments.resolution import Request, resolve
from workers.environments.steps import Steps
from workers.lifecycle.proof.packages import Installed


def add_packages(
    wanted: Sequence[str], environment: Environment | None, user: str, steps: Steps
) -> Environment | None:
    """Return an environment with just what `environment` lacks, or None if it lacks nothing.

    `user` is the version's uid. Raise BatchlineError if no releases fit the installed ones.
    """
    installed = Installed.read(environment)
    has = {framework_of(name): release for name, release in installed.releases().items()}
    needed = [
        each
        for each in map(Requirement, wanted)
        if not (release := has.get(framework_of(each.name)))
        or not each.specifier.contains(release, prereleases=True)
    ]
    if not needed:
        return None
    pins = tuple(f"{name}=={Release(release).public}" for name, release in sorted(has.items()))
    try:
        lock = resolve(Request(installed.python, tuple(map(str, needed)), False, pins), steps)
        added = [pin for pin in lock.packages if framework_of(Requirement(pin).name) not in has]
        return open_environment(Lock(lock.python, tuple(added)), user, False, steps)
    except BatchlineError as error:
        names = ", ".join(each.name for each in needed)
        problem = f"the converter needs {names}, which cannot be added to the version's packages"
        raise BatchlineError(f"{problem}: {error}") from error


def packages_folder(environment: Environment) -> Path:
    return Path(Installed.read(environment).folders[0][0])
