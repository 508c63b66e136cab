"""Keeps the log's files few and current: it expires rows, merges small files, and repairs the list.

Every web process runs these steps, and a lock in Redis lets one at a time do the work. That only
saves work: each change is a compare-and-set.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from django.conf import settings
from django.core.files.storage import storages
from django.db.models import Count, F, Q, QuerySet
from django.utils import timezone
from redis.exceptions import LockError

from batchline.core.errors import BatchlineError
from batchline.store import keys
from inference.models import LogErasure, LogFile
from inference.quality.log import erasure, files, writer
from inference.quality.log.entry import FILE_BYTES
from inference.quality.log.reader import conformed, logged_versions
from inference.quality.log.schema import schema_of
from registry.artifacts.collection import delete_log
from registry.artifacts.ownership import LOG_FOLDER, check_owner, logs_of_no_version, may_delete
from registry.artifacts.storage import bucket_errors, listing
from registry.models import ModelVersion
from registry.redis_client import shared_redis

logger = logging.getLogger(__name__)

# This many small files that have been merged equally often become one.
MERGED_AT_ONCE = 16
_SMALL_BYTES = FILE_BYTES // 8
# A file with some expired rows is rewritten at most this often. No reader gets them meanwhile.
_EXPIRY_SLACK = timedelta(hours=1)
# An unlisted file that is newer may be about to be listed.
_UNLISTED_AGE = timedelta(minutes=10)
_ERASURES_KEPT = timedelta(days=35, seconds=settings.BATCHLINE_REQUEST_TIMEOUT_SECONDS)
# A newer deletion is left to its caller, who is told how many rows it has removed.
_ERASURE_TIME = timedelta(minutes=1)
_LOCK_SECONDS = 120


def _alone(step: Callable[[], None]) -> Callable[[], None]:
    """Run a step unless another process runs one."""

    @wraps(step)
    def locked() -> None:
        lock = shared_redis().lock(keys.LOG_UPKEEP, _LOCK_SECONDS, blocking_timeout=1)
        try:
            with suppress(LockError), lock:
                step()
        except (BatchlineError, OSError) as error:
            logger.warning("upkeep of the prediction log must wait: %s", error)

    return locked


def tend() -> None:
    """Finish deletions that were interrupted, expire rows, and merge small files."""
    if _is_interrupted() or _expired().exists() or _crowded().exists():
        _tend()


@_alone
def _tend() -> None:
    if not may_delete():
        return
    if _is_interrupted():
        erasure.catch_up()
    for file in _expired().prefetch_related("version__model"):
        _expire(file)
    for place in _crowded():
        listed = _small().filter(version=place["version"], level=place["level"])
        for group in _groups(list(listed.prefetch_related("version__model").order_by("pk"))):
            # A file that has gone was rewritten, or else `repair` takes it off the list.
            with suppress(FileNotFoundError):
                _merge(group)


def _is_interrupted() -> bool:
    """Return whether some file lacks a deletion that is no longer new."""
    old = LogErasure.objects.filter(created_at__lt=timezone.now() - _ERASURE_TIME)
    last = old.order_by("pk").values_list("pk", flat=True).last()
    return erasure.behind(last or 0).exists()


def _expired() -> QuerySet[LogFile]:
    before = timezone.now() - F("keep")
    return LogFile.objects.filter(
        Q(last_time__lt=before) | Q(first_time__lt=before - _EXPIRY_SLACK)
    )


def _small() -> QuerySet[LogFile]:
    return LogFile.objects.filter(memory__lt=_SMALL_BYTES)


def _crowded() -> QuerySet[LogFile, Any]:
    """Return each version and level that has enough small files to merge."""
    counted = _small().values("version", "level").annotate(files=Count("pk"))
    return counted.filter(files__gte=MERGED_AT_ONCE).order_by("level")


def _expire(file: LogFile) -> None:
    before = timezone.now() - file.keep
    if file.last_time < before:
        erasure.replace([file], pa.table({}))
        return
    with suppress(FileNotFoundError):
        erasure.rewrite(file, lambda table: table.filter(pc.field("time") >= before))


def _groups(small: list[LogFile]) -> Iterator[list[LogFile]]:
    group: list[LogFile] = []
    for file in small:
        group.append(file)
        if sum(each.memory for each in group) > FILE_BYTES - _SMALL_BYTES:
            yield group
            group = []
    if len(group) >= MERGED_AT_ONCE:
        yield group


def _merge(group: list[LogFile]) -> None:
    schema = schema_of(group[0].version.inspection.caller_signature)
    tables = [schema.empty_table()]
    for file in group:
        with suppress(files.DamagedFile):
            tables.append(conformed(files.read_all(file.path), schema))
    erasure.replace(group, pa.concat_tables(tables), group[0].level + 1)


@_alone
def repair() -> None:
    """Make the list agree with the store, after a crash or the restore of a backup.

    Rows that only an unlisted file has are added again. The logs of deleted versions are deleted.
    """
    old = LogErasure.objects.filter(created_at__lt=timezone.now() - _ERASURES_KEPT)
    old.exclude(pk=LogErasure.last_key()).delete()
    with bucket_errors():
        if not (uids := listing(LOG_FOLDER)[0]):
            return
        for folder in logs_of_no_version() - check_owner(to_delete=True):
            delete_log(folder.rpartition("/")[2])
        versions = ModelVersion.objects.filter(uid__in=uids).select_related("model")
        for version in {*versions, *logged_versions()}:
            _repair(version)


def _repair(version: ModelVersion) -> None:
    folder, before = files.folder_of(version), timezone.now() - _UNLISTED_AGE
    listed = set(version.log_files.values_list("path", flat=True))
    stored = {f"{folder}/{name}" for name in listing(folder)[1]}
    for path in listed - stored:
        version.log_files.filter(path=path).delete()
    for path in sorted(stored - listed):
        with suppress(FileNotFoundError):
            if storages["default"].get_modified_time(path) < before:
                # What a crash cut short is no Parquet file.
                with suppress(files.DamagedFile):
                    writer.add(version, _unlisted_rows(version, files.read_all(path)))
                files.delete(path)


def _unlisted_rows(version: ModelVersion, table: pa.Table) -> pa.Table:
    """Return the rows that no listed file has."""
    times = pc.min_max(table["time"]).as_py()
    for file in version.log_files.filter(first_time__lte=times["max"], last_time__gte=times["min"]):
        with suppress(files.DamagedFile), files.opened(file.path) as parquet:
            parts = pc.unique(parquet.read(["part"], use_threads=False)["part"])
            table = table.filter(pc.invert(pc.is_in(table["part"], parts)))
    return table
