"""Reads a version's log, a file at a time, while other processes add to it and merge it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from django.db.models import QuerySet
from django.utils import timezone

from inference.models import LogFile
from inference.quality.log import files
from inference.quality.log.entry import Source, hash_of
from inference.quality.log.schema import own_ids, schema_of
from registry.models import ModelVersion

# What a version answered to its callers, directly or in a pipeline.
SERVED: tuple[Source, ...] = ("live", "stored", "step")
ALL: tuple[Source, ...] = (*SERVED, "shadow")
# From a bucket, more columns than this are quicker to fetch with the whole file.
_FEW_COLUMNS = 8
_SEARCHED_AT_ONCE = 4
# Its threads are kept, since each makes its own connection to a bucket.
_SEARCHERS = ThreadPoolExecutor(_SEARCHED_AT_ONCE, "log-search")


def logged_versions(model: str | None = None) -> QuerySet[ModelVersion]:
    """Return the versions that have a log, of one model or of all, oldest first."""
    versions = ModelVersion.objects.filter(pk__in=LogFile.objects.values("version"))
    versions = versions.filter(model__name=model) if model else versions
    return versions.select_related("model").order_by("pk")


def files_between(
    version: ModelVersion, since: datetime | None, until: datetime | None
) -> QuerySet[LogFile]:
    """Return the files that may have rows of a period."""
    listed = version.log_files.filter(last_time__gte=since) if since else version.log_files.all()
    return listed.filter(first_time__lt=until) if until else listed


def read(
    version: ModelVersion,
    columns: Sequence[str] | None = None,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    sources: Collection[Source] = SERVED,
    request_ids: Collection[str] | None = None,
    own: Collection[str] | None = None,
    newest_first: bool = False,
) -> Iterator[pa.Table]:
    """Yield the rows from `since` until before `until`, in tables of at most about 32 MiB.

    `columns` are some of those of `schema_of`, by default all. With `request_ids` or `own`, only
    rows are read that have one of the former, or one of the latter among their `own_ids`. Each
    row comes once, in roughly the order of time. No table is empty, and no row has expired.
    """
    schema = schema_of(version.inspection.caller_signature)
    wanted = pa.schema([schema.field(name) for name in columns or schema.names])
    search = None if request_ids is None and own is None else Search(request_ids or (), own or ())
    needed = {*wanted.names, "time", "source", "part", *(Search.COLUMNS if search else ())}
    listed = files_between(version, since, until)
    listed = listed.order_by("-last_time" if newest_first else "first_time", "pk")
    # A file that has gone was merged or rewritten. Its rows are in one that a new list has.
    seen: set[str] = set()
    parts: set[int] = set()
    stale = True
    while stale:
        stale, earlier = False, pa.array(parts, pa.int64())
        unread = [file for file in listed.all() if file.path not in seen]
        for file, load in _loads(unread, needed, search):
            seen.add(file.path)
            try:
                table = load()
            except FileNotFoundError:
                stale = True
                continue
            if table is None:
                continue
            parts.update(pc.unique(table["part"]).to_pylist())
            oldest = max(since or file.first_time, timezone.now() - file.keep)
            keep = pc.and_not(
                pc.is_in(table["source"], pa.array(sources, pa.string())),
                pc.is_in(table["part"], earlier),
            )
            keep = pc.and_(keep, pc.greater_equal(table["time"], oldest))
            keep = pc.and_(keep, pc.less(table["time"], until)) if until else keep
            if not pc.all(keep).as_py():
                table = table.filter(keep)
            if len(table):
                yield conformed(table, wanted)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return a table with just these columns. One that it lacks is null."""
    have = set(table.column_names)
    columns = [table[f.name] if f.name in have else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema=schema)


class Search:
    """Finds rows by their ids. It first reads only their hashes, which is ten times as quick."""

    COLUMNS = ("request_id", "id", "client_id")

    def __init__(self, request_ids: Collection[str], own: Collection[str]) -> None:
        self._request_ids = pa.array(request_ids, pa.string())
        self._own = pa.array(own, pa.string())
        self.hashes = {
            name: np.array([*map(hash_of, ids)], np.uint32)
            for name, ids in (("request_hash", request_ids), ("own_hash", own))
            if ids
        }

    def matching(self, table: pa.Table) -> pa.Table:
        by_request = pc.is_in(table["request_id"], self._request_ids)
        return table.filter(pc.or_(by_request, pc.is_in(own_ids(table), self._own)))


def groups_with(file: pq.ParquetFile, hashes: dict[str, np.ndarray]) -> list[int]:
    """Return the row groups in which any of these columns has one of its hashes."""
    table, found = file.read(list(hashes), use_threads=False), np.empty(0, np.int64)
    for name, values in hashes.items():
        found = np.append(found, np.flatnonzero(np.isin(table[name].to_numpy(), values)))
    if not len(found):
        return []
    ends = np.cumsum([file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)])
    groups: list[int] = np.unique(np.searchsorted(ends, found, "right")).tolist()
    return groups


def _loads(
    listed: list[LogFile], needed: set[str], search: Search | None
) -> Iterator[tuple[LogFile, Callable[[], pa.Table | None]]]:
    """Yield each file with a function that returns its rows. A search runs on several at once."""
    for start in range(0, len(listed), _SEARCHED_AT_ONCE):
        some = listed[start : start + _SEARCHED_AT_ONCE]
        loads = [partial(_load, file, needed, search) for file in some]
        started = [_SEARCHERS.submit(load).result for load in loads] if search else loads
        yield from zip(some, started, strict=True)


def _load(file: LogFile, needed: set[str], search: Search | None) -> pa.Table | None:
    with files.opened(file.path, whole=not search and len(needed) > _FEW_COLUMNS) as parquet:
        groups = groups_with(parquet, search.hashes) if search else range(parquet.num_row_groups)
        if not groups:
            return None
        names = [name for name in parquet.schema_arrow.names if name in needed]
        table = parquet.read_row_groups(groups, names, use_threads=False)
    return search.matching(table) if search else table
