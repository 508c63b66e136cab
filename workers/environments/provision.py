"""Gives a version its environment, from a new plan or from its lock."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from packaging.requirements import Requirement

from batchline.core.config.environment import Lock
from batchline.core.config.requirements import KNOWN_FRAMEWORKS
from batchline.core.errors import BatchlineError, Cancelled, InvalidConfig, Unavailable
from batchline.core.versions import Version
from workers.environments.building import open_environment
from workers.environments.environment import Environment
from workers.environments.installed import why_unmet
from workers.environments.plan import Plan, make_plan, request_for_gpu, request_for_releases
from workers.environments.pythons import OWN_PYTHON
from workers.environments.resolution import resolve
from workers.environments.steps import Steps
from workers.logs import version_log

T = TypeVar("T")

_FRAMEWORK_OF_MODULE = {module: name for name, module in KNOWN_FRAMEWORKS.items()}


@dataclass(frozen=True)
class Provided(Generic[T]):
    """What an attempt gave, with the lock that it ran on, if any, and notes for the user."""

    result: T
    lock: Lock | None
    notes: tuple[str, ...] = ()


class Provider:
    """Provides one version's environment on this worker, and reports to the version's log.

    A method may take as long as a build does, and raises BatchlineError with the cause.
    """

    def __init__(
        self,
        version: Version,
        folder: Path,
        device: str,
        keep_going: Callable[[], bool] = lambda: True,
        say: Callable[[str], object] | None = None,
    ) -> None:
        self._version, self._folder, self._device = version, folder, device
        self._keep_going = keep_going
        self._say = say or version_log(version.uid, str(version)).write

    def plan(self, imported: tuple[str, ...] = ()) -> Plan:
        version = self._version
        return make_plan(version.config, self._folder, version.trusted, self._device, imported)

    def derive(
        self, attempt: Callable[[Environment | None], T], heed_listed: bool = True
    ) -> Provided[T]:
        """Call `attempt` with the environment that the version's config and files ask for.

        If it fails for want of a known framework, as one inside a pickle, it is called again with
        that too. Without `heed_listed`, what the artifact merely lists is no reason to build.
        """
        imported: tuple[str, ...] = ()
        while True:
            plan, lock, environment = self.plan(imported), None, None
            if reasons := plan.unmet + (plan.unmet_listed if heed_listed else ()):
                why = "; ".join(reasons[:3])
                self._say(f"it gets an environment, since {why}")
                with self._building(why) as steps:
                    lock = resolve(plan.request, steps)
                    environment = self._open(lock, steps)
            try:
                return Provided(attempt(environment), lock, plan.notes)
            except (Cancelled, Unavailable):
                raise
            except BatchlineError as error:
                missing = re.search(r"No module named '(\w+)'", error.message)
                framework = _FRAMEWORK_OF_MODULE.get(missing[1]) if missing else None
                if framework and framework not in imported:
                    imported += (framework,)
                    continue
                advice = ["Name its package in environment.requirements."] if missing else []
                if advice := [*advice, *plan.notes]:
                    error.message = " ".join([f"{error.message.rstrip('.')}.", *advice])
                raise

    def from_lock(self, lock: Lock) -> Environment | None:
        """Return a stored lock's environment, or None if the worker has exactly its packages."""
        version, for_gpu = self._version, None
        if self._device != "cpu":
            for_gpu = request_for_gpu(lock, str(version.config.runtime), version.trusted)
        differs = any(why_unmet(Requirement(pin), "cpu") for pin in lock.packages)
        if lock.python == OWN_PYTHON and not (differs or for_gpu):
            return None
        with self._building("it has a lock") as steps:
            return self._open(resolve(for_gpu, steps) if for_gpu else lock, steps)

    def from_releases(self, python: str, releases: Mapping[str, str]) -> Environment:
        """Return an environment with this Python, and these releases of packages by name."""
        version = self._version
        request = request_for_releases(
            version.config, self._folder, version.trusted, self._device, python, releases
        )
        with self._building("it needs the packages that it was registered with") as steps:
            return self._open(resolve(request, steps), steps)

    def _open(self, lock: Lock, steps: Steps) -> Environment:
        return open_environment(lock, self._version.uid, self._version.trusted, steps)

    @contextmanager
    def _building(self, why: str) -> Iterator[Steps]:
        try:
            yield Steps(self._say, self._keep_going)
        except Cancelled:
            raise
        except (BatchlineError, OSError) as error:
            raise InvalidConfig(f"{why}; its environment cannot be built: {error}") from error
