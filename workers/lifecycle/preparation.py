"""Inspects and loads versions, each in the environment that it needs."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from batchline.core.config.version_config import VersionConfig
from batchline.core.versions import InspectionResult, Version
from registry.versions import publish, samples
from registry.versions.edits import check_names
from workers.environments.environment import Environment
from workers.environments.provision import Provider
from workers.execution.instance import Instance
from workers.lifecycle import proof
from workers.lifecycle.inspection.messages import InspectionOutcome
from workers.lifecycle.inspection.process import inspect_version
from workers.supervision.shared_state import Deadline

# Each inspection loads a model. A version that waits for its build takes no turn.
_INSPECTING = threading.BoundedSemaphore(4)


def inspect_new(
    version: Version, folder: Path, device: str, keep_going: Callable[[], bool]
) -> tuple[VersionConfig, InspectionResult]:
    """Inspect a pending version, and return its completed config and inspection result."""
    sample = samples.find_sample(version.uid)

    def attempt(environment: Environment | None) -> InspectionOutcome:
        environment = proof.inherited_environment(version, folder, device, environment)
        with _INSPECTING:
            return inspect_version(version, folder, device, keep_going, environment, sample)

    provided = Provider(version, folder, device, keep_going).derive(attempt)
    config, inspection = provided.result.config, provided.result.inspection
    if provided.result.sample:
        samples.replace_sample(version.uid, provided.result.sample)
    check_names(config, inspection.caller_signature)
    return config, replace(
        inspection,
        inspected_in="environment" if provided.lock else "worker",
        lock=provided.lock,
        notes=inspection.notes + provided.notes,
    )


def environment_of(version: Version, folder: Path, device: str) -> Environment | None:
    """Return the environment of a ready version, or None if it runs on the worker's packages."""
    attempt = partial(proof.serving_environment, version, folder, device)
    return Provider(version, folder, device).restore(attempt).result


def load_checked(
    version: Version,
    folder: Path,
    device: str,
    start: Callable[[Environment | None], Instance],
    deadline: Deadline,
) -> Instance:
    """Return an instance that may serve. `start` loads the version in an environment.

    `deadline` is set for each call of the model that is made in the worker's own process.
    """
    inherited = proof.inherited_releases(version)

    def attempt(environment: Environment | None) -> Instance:
        return proof.load_proved(version, folder, device, environment, start, deadline, inherited)

    provided = Provider(version, folder, device).restore(attempt)
    if provided.lock and not version.inspection.lock:
        try:
            publish.record_lock(version.uid, provided.lock)
        except BaseException:
            provided.result.close()
            raise
    return provided.result
