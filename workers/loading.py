"""A version and its folder to an executor that is warm."""

from pathlib import Path

from batchline.core.versions import Version
from workers.execute import Executor


def load_version(version: Version, path: Path, device: str) -> Executor:
    """Load a ready version and warm it on its examples or on seeded inputs."""
    raise NotImplementedError
