"""Lists this machine's environments, and deletes those that nothing uses."""

import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from django.conf import settings
from django.db.models import QuerySet

from batchline.core.config.requirements import without_credentials
from registry.models import ModelVersion
from workers.environments import uv
from workers.environments.building import AHEAD
from workers.environments.folders import Flock, remove

# A version that failed or was deleted is often registered again soon.
_IDLE_SECONDS = 3600


class Built(TypedDict):
    """An environment on this machine. It is `kept` if it was built ahead of a registration."""

    name: str
    python: str
    packages: list[str]
    versions: list[str]
    kept: bool


def list_built() -> list[Built]:
    found: list[Built] = []
    for folder in _folders():
        # It may be half built, or half deleted.
        with suppress(FileNotFoundError):
            users = _users(folder)
            found.append(
                {
                    "name": folder.name,
                    "python": (folder / "python.txt").read_text(),
                    "packages": without_credentials((folder / "lock.txt").read_text()).splitlines(),
                    "versions": sorted(map(str, _versions(users).select_related("model"))),
                    "kept": AHEAD in users,
                }
            )
    return found


def collect(idle_seconds: float = _IDLE_SECONDS, spare_ahead: bool = True) -> list[str]:
    """Delete the environments that no process runs in and no version has. Return their names."""
    deleted = []
    for folder in _folders():
        # The second is held by an installer that has outlived its worker.
        with Flock(f"{folder.name}.used") as used, Flock(f"{folder.name}.making") as making:
            free = used.take() and making.take() and folder.exists()
            if free and not _is_wanted(folder, idle_seconds, {AHEAD} if spare_ahead else ()):
                remove(folder)
                deleted.append(folder.name)
    if deleted:
        uv.clean_cache()
    return deleted


def _is_wanted(folder: Path, idle_seconds: float, spared: Container[str]) -> bool:
    users = _users(folder)
    used_at = max(((folder / "users" / user).stat().st_mtime for user in users), default=0)
    if used_at > time.time() - idle_seconds or any(user in spared for user in users):
        return True
    return _versions(users).exists()


def _versions(uids: list[str]) -> QuerySet[ModelVersion]:
    return ModelVersion.objects.filter(uid__in=uids).exclude(status=ModelVersion.Status.FAILED)


def _folders() -> list[Path]:
    return sorted(settings.BATCHLINE_ENVIRONMENTS.glob("built/*/"))


def _users(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.glob("users/*"))
