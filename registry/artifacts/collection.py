"""Deletes stored files that no version uses, such as those left by a crash or an outage."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import TypedDict

from django.core.files.storage import storages
from django.utils import timezone

from batchline.core.errors import BadRequest, Unavailable
from registry.artifacts import version_files as artifacts
from registry.artifacts.ownership import (
    LOG_FOLDER,
    artifact_folders,
    check_owner,
    logs_of_no_version,
    may_delete,
)
from registry.artifacts.storage import bucket_errors, listing
from registry.models import Artifact

# An upload in progress has files but no version yet, so what was written lately is left alone.
DEFAULT_HOURS = 24
_MAX_HOURS = 24 * 3650


class Unused(TypedDict):
    """A folder of the artifact store that no version uses, and its size in bytes."""

    folder: str
    size: int


class Collected(TypedDict):
    """The unused artifacts that were deleted or, in a dry run, would be."""

    dry_run: bool
    size: int
    artifacts: list[Unused]


def collect(*, dry_run: bool = False, older_than_hours: int = DEFAULT_HOURS) -> Collected:
    """Delete the unused artifacts that are older than `older_than_hours`, and list them."""
    if not 1 <= older_than_hours <= _MAX_HOURS:
        raise BadRequest(f"expected 1 to {_MAX_HOURS}", "older_than_hours")
    before = timezone.now() - timedelta(hours=older_than_hours)
    storage = storages["default"]
    found: list[Unused] = []
    spared = check_owner(to_delete=True)
    with bucket_errors():
        folders = artifact_folders() - spared
        # Read after the listing, so that an upload which ends meanwhile is among them.
        rows = Artifact.objects.values_list("uid", flat=True)
        unused = set(Artifact.unused().filter(created_at__lt=before).values_list("uid", flat=True))
        for uid in sorted(unused | (folders - set(rows)) | (logs_of_no_version() - spared)):
            # Another collection may be deleting the same files.
            with suppress(FileNotFoundError):
                paths = list(_files(uid))
                written = [storage.get_modified_time(path) for path in paths]
                # An empty folder may be an upload that has only just begun.
                if uid in unused or (written and max(written) < before):
                    found.append({"folder": uid, "size": sum(map(storage.size, paths))})
                    if not dry_run:
                        # Delete the files first, to free disk space for the database's write.
                        artifacts.delete_files(uid, [p.removeprefix(f"{uid}/") for p in paths])
                        Artifact.objects.filter(uid=uid).delete()
    return {"dry_run": dry_run, "size": sum(one["size"] for one in found), "artifacts": found}


def delete_log(uid: str) -> None:
    """Delete the prediction log of a deleted version. What fails is left for a later clean-up."""
    folder = f"{LOG_FOLDER}/{uid}"
    with suppress(Unavailable), bucket_errors():
        if (names := listing(folder)[1]) and may_delete():
            artifacts.delete_files(folder, names)


def _files(folder: str) -> Iterator[str]:
    folders, names = listing(folder)
    yield from (f"{folder}/{name}" for name in names)
    for name in folders:
        yield from _files(f"{folder}/{name}")
