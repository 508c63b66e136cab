"""Inspects and loads versions, each in the environment that it needs."""

from collections.abc import Callable
from pathlib import Path

from batchline.core.config.version_config import VersionConfig
from batchline.core.versions import InspectionResult, Version
from workers.environments.environment import Environment
from workers.execution.instance import Instance
from workers.lifecycle.inspection.process import inspect_version


def inspect_new(
    version: Version, folder: Path, device: str, keep_going: Callable[[], bool]
) -> tuple[VersionConfig, InspectionResult]:
    """Inspect a pending version, and return its completed config and inspection result."""
    return inspect_version(version, folder, device, keep_going)


def environment_of(version: Version, folder: Path, device: str) -> Environment | None:
    """Return the environment of a ready version, or None if it runs on the worker's packages."""
    return None


def load_checked(
    version: Version, folder: Path, device: str, start: Callable[[Environment | None], Instance]
) -> Instance:
    """Return an instance that may serve. `start` loads the version in an environment."""
    return start(environment_of(version, folder, device))
