"""Builds environments outside a worker, for a machine that will have no network."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import BatchlineError, Conflict
from batchline.core.names import Ref
from batchline.core.versions import Version
from registry.artifacts.version_files import list_files, local_folder
from registry.models import ModelVersion
from registry.sources import prepare
from registry.versions.checks import check_version
from registry.versions.resolve import find_version
from workers.environments.building import AHEAD
from workers.environments.environment import Environment
from workers.environments.provision import Provider
from workers.lifecycle.inspection.process import inspect_version
from workers.lifecycle.proof import serving_environment

Say = Callable[[str], object]


def for_files(
    files: Sequence[Path], config: VersionConfig, trusted: bool, device: str, say: Say
) -> str | None:
    """Build the environment that registering these files would, and return its name, if any."""
    with prepare(files, config) as prepared:
        folder = prepared.folder
        config = check_version(prepared.config, list_files(folder), trusted)
        version = Version(AHEAD, files[0].name, 0, config, trusted=trusted)

        def attempt(environment: Environment | None) -> str | None:
            # Only a load shows what the model imports. This machine need not have the GPU.
            if device == "cpu":
                inspect_version(version, folder, device, lambda: True, environment)
            return _name(environment)

        return Provider(version, folder, device, say=say).derive(attempt).result


def for_versions(refs: Sequence[Ref], device: str, say: Say) -> Iterator[tuple[str, str | None]]:
    """Build the environments of these versions, or of all. Yield each with the name of its own.

    One that fails does not keep the others from being built; BatchlineError comes at the end.
    """
    ready = ModelVersion.objects.filter(status=ModelVersion.Status.READY).order_by("pk")
    failed = []
    for row in [find_version(ref) for ref in refs] or ready:
        try:
            yield str(row), _name(_environment_of(row, device, say))
        except BatchlineError as error:
            say(f"{row}: {error}")
            failed.append(str(row))
    if failed:
        raise BatchlineError(f"no environment was built for {', '.join(failed)}")


def _environment_of(row: ModelVersion, device: str, say: Say) -> Environment | None:
    if row.artifact is None:
        raise Conflict("it failed, and has no files")
    version, folder = row.snapshot(), local_folder(row.artifact)
    provider = Provider(version, folder, device, say=say)
    environment = provider.restore(lambda environment: environment, fall_back=False).result
    # Only a load shows whether it needs the packages that it was registered with.
    if device == "cpu":
        return serving_environment(version, folder, device, environment)
    return environment


def _name(environment: Environment | None) -> str | None:
    return environment.python.parents[2].name if environment else None
