"""Gives a version its environment, from a new plan or from its lock."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from msgspec.structs import replace
from packaging.requirements import Requirement

from batchline.core.config.environment import EnvironmentConfig, Lock
from batchline.core.config.requirements import KNOWN_FRAMEWORKS
from batchline.core.errors import BatchlineError, Cancelled, InvalidConfig, Unavailable
from batchline.core.versions import Version
from workers.environments.building import open_environment
from workers.environments.environment import Environment
from workers.environments.installed import why_unmet
from workers.environments.llama_server import provide_server
from workers.environments.plan import Plan, make_plan, request_for_gpu, request_for_releases
from workers.environments.pythons import OWN_PYTHON
from workers.environments.resolution import resolve
from workers.environments.steps import Steps
from workers.logs import version_log

T = TypeVar("T")

_MISSING = re.compile(r"No module named '(\w+)'")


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
        self._say = say or version_log(version.uid, str(version)).progress

    def derive(
        self, attempt: Callable[[Environment | None], T], heed_listed: bool = True
    ) -> Provided[T]:
        """Call `attempt` with the environment that the version's config and files ask for.

        If it fails for want of a known framework, as one that a model.py imports, it is called
        again with that too. Without `heed_listed`, what the artifact lists is no reason to build.
        """
        if self._version.config.runtime == "gguf":
            provide_server(self._device, Steps(self._say, self._keep_going))
        found: dict[str, str] = {}
        plan = self._plan(found)
        while True:
            lock = environment = None
            if reasons := plan.unmet + (plan.unmet_listed if heed_listed else ()):
                why = "; ".join(reasons[:3])
                self._say(f"it gets an environment, since {why}")
                with self._building(why) as steps:
                    lock = self._version.inspection.lock or resolve(plan.request, steps)
                    environment = self._open(lock, steps)
            try:
                return Provided(attempt(environment), lock, plan.notes)
            except (Cancelled, Unavailable):
                raise
            except BatchlineError as error:
                asked = _asked_for(error.message)
                found = found | {name: at for name, at in asked.items() if not found.get(name)}
                tried, plan = plan, self._plan(found) if asked else plan
                # A framework that the worker has changes nothing while no environment is used.
                if plan == tried or not (lock or plan.unmet):
                    error.message = _with_advice(error.message, plan)
                    raise

    def restore(
        self, attempt: Callable[[Environment | None], T], fall_back: bool = True
    ) -> Provided[T]:
        """Call `attempt` with a ready version's environment.

        With `fall_back`, one that was inspected on a worker's own packages is tried on this
        worker's if its environment fails, unless they lack something that it needs.
        """
        inspection = self._version.inspection
        if inspection.inspected_in == "environment":
            assert inspection.lock
            return Provided(attempt(self._from_lock(inspection.lock)), inspection.lock)
        tried: list[Environment | None] = []

        def record(environment: Environment | None) -> T:
            tried.append(environment)
            return attempt(environment)

        try:
            # One from before there were environments has served without what it lists.
            return self.derive(record, heed_listed=inspection.inspected_in is not None)
        except (Cancelled, Unavailable):
            raise
        except BatchlineError as error:
            if not fall_back or None in tried or not self._may_fall_back():
                raise
            self._say(f"{error}; trying the worker's own packages")
            try:
                return Provided(attempt(None), None)
            except (Cancelled, Unavailable):
                raise
            except BatchlineError:
                raise error from None

    def from_releases(self, python: str, releases: Mapping[str, str]) -> Environment:
        """Return an environment with this Python, and these releases of packages by name."""
        version = self._version
        request = request_for_releases(
            version.config, self._folder, version.trusted, self._device, python, releases
        )
        with self._building("it needs the packages that it was registered with") as steps:
            return self._open(resolve(request, steps), steps)

    def _may_fall_back(self) -> bool:
        version = self._version
        # What it lists may be the very thing that cannot be read.
        given = version.config.environment or EnvironmentConfig()
        unlisted = EnvironmentConfig(given.python or OWN_PYTHON, given.requirements or ())
        config = replace(version.config, environment=unlisted)
        plan = make_plan(config, self._folder, version.trusted, self._device, {})
        return not (plan.unsafe_here or (version.inspection.inspected_in and plan.unmet))

    def _plan(self, found: Mapping[str, str]) -> Plan:
        version = self._version
        return make_plan(version.config, self._folder, version.trusted, self._device, found)

    def _from_lock(self, lock: Lock) -> Environment | None:
        """Return a stored lock's environment, or None if the worker has exactly its packages."""
        differs = any(why_unmet(Requirement(pin), self._device) for pin in lock.packages)
        if lock.python == OWN_PYTHON and not differs:
            return None
        with self._building("it has a lock") as steps:
            return self._open(lock, steps)

    def _open(self, lock: Lock, steps: Steps) -> Environment:
        version = self._version
        runtime = str(version.config.runtime)
        if self._device != "cpu" and (request := request_for_gpu(lock, runtime, version.trusted)):
            lock = resolve(request, steps)
        return open_environment(lock, version.uid, version.trusted, steps)

    @contextmanager
    def _building(self, why: str) -> Iterator[Steps]:
        try:
            yield Steps(self._say, self._keep_going)
        except Cancelled:
            raise
        except (BatchlineError, OSError) as error:
            raise InvalidConfig(f"{why}; its environment cannot be built: {error}") from error


def _asked_for(failure: str) -> dict[str, str]:
    """Return the known framework that a failed load lacked, with the release that it names."""
    if saved := re.search(r"saved by (scikit-learn|xgboost) (\d+(\.\d+)+) and would", failure):
        return {saved[1]: saved[2]}
    if saved := re.search(r"Trying to unpickle \w+ \w+ from version (\d+(\.\d+)+) when", failure):
        return {"scikit-learn": saved[1]}
    missing = _MISSING.search(failure)
    return {
        name: "" for name, module in KNOWN_FRAMEWORKS.items() if missing and missing[1] == module
    }


def _with_advice(failure: str, plan: Plan) -> str:
    missing = ["Name its package in environment.requirements."] if _MISSING.search(failure) else []
    advice = [*missing, *plan.notes]
    return " ".join([f"{failure.rstrip('.')}.", *advice]) if advice else failure
