"""Removes rows from the log by their ids, for good.

A deletion is first recorded as a `LogErasure`, and each file notes the last one that it has had.
So rows that were still in a buffer, or in a file that was being merged, are removed as well.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from django.db import transaction
from django.db.models import QuerySet

from batchline.core.errors import BadRequest, encodable
from inference.models import LogErasure, LogFile
from inference.models.log import keep_of
from inference.quality.log import files, signals
from inference.quality.log.entry import LONGEST_ID, hash_of
from inference.quality.log.reader import groups_with
from inference.quality.log.schema import own_ids
from registry.artifacts.ownership import check_owner
from registry.models import Installation, ModelVersion, RegisteredModel

MAX_IDS = 10_000


class Erased(TypedDict):
    """How many rows were removed from the files. Any that are still on their way never arrive."""

    rows: int


def erase(model: RegisteredModel, ids: Sequence[str], erased_by: str = "") -> Erased:
    """Remove a model's rows that have one of these request ids or own ids, and their labels.

    If the model is a pipeline, its steps' rows go too.
    """
    if not 1 <= len(ids) <= MAX_IDS:
        raise BadRequest(f"expected 1 to {MAX_IDS} ids", "ids")
    ids = [encodable(id)[:LONGEST_ID] for id in ids]
    check_owner(to_delete=True)
    with transaction.atomic():
        # One at a time, so that the records appear in the order of their keys.
        Installation.objects.select_for_update().get(pk=1)
        LogErasure.objects.create(
            model=model.name, digests={_digest(id): hash_of(id) for id in ids}, created_by=erased_by
        )
    signals.erased.send(LogFile, model=model.name, ids=ids, items=[], own=[])
    return {"rows": catch_up()}


def behind(erasure: int) -> QuerySet[LogFile]:
    """Return the files that have not had the deletion with this key."""
    return LogFile.objects.filter(erased_through__lt=erasure)


def catch_up() -> int:
    """Apply every deletion to the files that have not had it. Return the number of rows removed."""
    removed = 0
    # Again, for the files that were merged meanwhile.
    while listed := list(behind(LogErasure.last_key()).prefetch_related("version__model")):
        removed += sum(map(scrub, listed))
    return removed


def scrub(file: LogFile) -> int:
    """Apply to a file the deletions that it has not had. Return the number of rows removed."""
    latest = LogErasure.last_key()
    erasures = list(LogErasure.objects.filter(pk__gt=file.erased_through))
    hashes = np.array([hash for each in erasures for hash in each.digests.values()], np.uint32)
    removed = 0
    try:
        with files.opened(file.path) as parquet:
            hit = groups_with(parquet, {"request_hash": hashes, "own_hash": hashes})
        file.erased_through = latest
        if hit:
            removed = rewrite(file, lambda table: without_erased(file.version, table, erasures))
    except files.DamagedFile:
        # What is left of it may hold the rows.
        replace([file], pa.table({}))
    except FileNotFoundError:
        # It was replaced, and its row with it. Or it is lost, and has nothing to remove.
        pass
    file.unchanged().update(erased_through=latest)
    return removed


def rewrite(file: LogFile, keep: Callable[[pa.Table], pa.Table]) -> int:
    """Replace a file with the rows that `keep` returns, and return how many fewer they are."""
    kept = keep(files.read_all(file.path))
    return file.rows - len(kept) if len(kept) < file.rows and replace([file], kept) else 0


def replace(old: Sequence[LogFile], table: pa.Table, level: int | None = None) -> bool:
    """Put one file in the place of several. Return False if another process has replaced any."""
    first = old[0]
    new = files.save(first.version, table) if len(table) else None
    with transaction.atomic():
        keep = keep_of(first.version)
        won = LogFile.objects.filter(path__in=[file.path for file in old]).delete()[0] == len(old)
        if not won:
            transaction.set_rollback(True)
        elif new:
            new.keep = keep
            new.level = first.level if level is None else level
            new.erased_through = min(file.erased_through for file in old)
            new.save()
    for file in old if won else [new] if new else []:
        files.delete(file.path)
    return won


def without_erased(
    version: ModelVersion, table: pa.Table, erasures: Sequence[LogErasure]
) -> pa.Table:
    """Return a table without the rows that these deletions name."""
    for erasure in erasures:
        hashes = pa.array(erasure.digests.values(), pa.uint32())
        by_request = _named(erasure, table["request_id"], pc.is_in(table["request_hash"], hashes))
        by_own = _named(erasure, own_ids(table), pc.is_in(table["own_hash"], hashes))
        # A caller may use an id of its own again.
        gone = pc.or_(by_request, pc.and_(by_own, pc.less_equal(table["time"], erasure.created_at)))
        if erasure.model != version.model.name:
            in_it = pc.starts_with(table["pipeline"], f"{erasure.model}@").fill_null(False)
            gone = pc.and_(gone, in_it)
        if pc.any(gone).as_py():
            ids = (table[name].filter(gone).to_pylist() for name in ("request_id", "id"))
            items = list(zip(*ids, strict=True))
            own = own_ids(table).filter(gone).to_pylist()
            signals.erased.send(LogFile, model=version.model.name, ids=[], items=items, own=own)
            table = table.filter(pc.invert(gone))
    return table


def _named(erasure: LogErasure, ids: pa.ChunkedArray, likely: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return which of the ids a deletion names. Only the `likely` ones are tested."""
    found = [
        id for id in pc.unique(ids.filter(likely)).to_pylist() if _digest(id) in erasure.digests
    ]
    return pc.is_in(ids, pa.array(found, pa.string()))


def _digest(id: str) -> str:
    return hashlib.sha256(id.encode()).hexdigest()[:32]
