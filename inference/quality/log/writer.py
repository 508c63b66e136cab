"""Adds rows to a version's log."""

from collections.abc import Sequence
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
from django.db import IntegrityError

from inference.models import LogErasure
from inference.models.log import keep_of
from inference.quality.log import erasure, files
from inference.quality.log.entry import LogEntry
from inference.quality.log.schema import to_table
from registry.models import ModelVersion

_CLOCK_SKEW = timedelta(minutes=10)


def write(version: ModelVersion, entries: Sequence[LogEntry]) -> int:
    """Store the entries as one file of a version's log, and return how many rows they gave."""
    table = to_table(version.inspection.caller_signature, entries)
    add(version, table)
    return len(table)


def add(version: ModelVersion, table: pa.Table) -> None:
    """Store a table of the log's columns, without the rows that were deleted while they waited."""
    applied = LogErasure.last_key()
    if len(table):
        since = pc.min(table["time"]).as_py() - _CLOCK_SKEW
        table = erasure.without_erased(version, table, LogErasure.since(since))
    if not len(table):
        return
    file = files.save(version, table)
    file.erased_through = applied
    try:
        file.keep = keep_of(version)
        file.save()
    except IntegrityError:
        # The version was deleted meanwhile.
        files.delete(file.path)
        return
    if LogErasure.last_key() > applied:
        erasure.scrub(file)
