"""Saves a job's results so far, in order, as files called parts.

The parts are checkpoints: a feeder that takes over a job resumes after the last one.
"""

import io
import time
from collections import Counter
from collections.abc import Iterator

import msgspec
import pyarrow as pa
from django.db import transaction
from django.db.models import QuerySet
from msgspec.structs import replace

from batchline.codecs.files.table_layout import IN_ORDER
from inference.jobs import files
from inference.jobs.results import ERROR_CODE
from inference.models import Job, JobPart
from inference.models.job import JOB_FORMAT
from inference.usage.job_storage import save_counted

_PART_BYTES = 2 * 2**20
# A part is saved at least this often; more seldom as the job goes on, to keep their number down.
_FIRST_SECONDS, _LONGEST_SECONDS = 1, 30


class LeaseLost(Exception):
    """Raised when the job was cancelled or deleted, or another feeder has taken it."""


class Parts:
    """Buffers the results of the job's current pass, and saves them as parts.

    `mine` is a query that finds the job only while this feeder leases it.
    """

    def __init__(self, job: Job, mine: QuerySet[Job]) -> None:
        self._job = job
        self._mine = mine
        self._saved = 0
        # Replaced, never changed, since the heartbeat's thread reads it.
        self.error_counts: Counter[str] = Counter()
        saved = job.parts.filter(pass_number=job.passes)
        for rows, error_counts in saved.values_list("rows", "error_counts"):
            self._saved += rows
            self.error_counts.update(error_counts)
        self._saved_counts = self.error_counts
        self.rows = self._saved
        self._buffered: list[pa.Table] = []
        self._buffered_bytes = 0
        self._began = self._saved_at = time.monotonic()

    def add(self, table: pa.Table) -> None:
        self._buffered.append(table)
        self._buffered_bytes += table.nbytes
        self.rows += len(table)
        self.error_counts = self.error_counts + Counter(table[ERROR_CODE].drop_null().to_pylist())
        self.save_if_due()

    def save_if_due(self) -> None:
        now = time.monotonic()
        interval = min(_FIRST_SECONDS + (now - self._began) / 50, _LONGEST_SECONDS)
        if self._buffered_bytes >= _PART_BYTES or now - self._saved_at >= interval:
            self.save()

    def save(self) -> None:
        """Save the buffered results as a part. Raise LeaseLost if the job is not this feeder's."""
        if not self._buffered:
            return
        content, name = io.BytesIO(), files.fresh_name("part")
        table = pa.concat_tables(self._buffered).combine_chunks()
        with pa.ipc.new_stream(content, table.schema) as writer:
            writer.write_table(table)
        save_counted(self._job, self._mine, name, content)
        with transaction.atomic():
            if not self._mine.update(crashes=0):
                raise LeaseLost
            JobPart.objects.create(
                job=self._job,
                pass_number=self._job.passes,
                start=self._saved,
                rows=len(table),
                error_counts=self.error_counts - self._saved_counts,
                file=name,
            )
        self._saved, self._saved_counts = self.rows, self.error_counts
        self._buffered, self._buffered_bytes, self._saved_at = [], 0, time.monotonic()


@transaction.atomic
def upgrade(job: Job, mine: QuerySet[Job]) -> None:
    """Upgrade a job of format 1 to the current format, and restart it from its first row.

    Its parts number their rows without the empty ones, and may hold answers to misread cells. In
    that format, a job with no `columns` states that its file's columns are in the model's order.
    """
    options = replace(job.options, columns=job.options.columns or IN_ORDER)
    text = msgspec.json.encode(options).decode()
    if not mine.update(
        format=JOB_FORMAT, options_json=text, passes=1, rows=None, done_rows=0, error_counts={}
    ):
        raise LeaseLost
    job.parts.all().delete()
    job.refresh_from_db()


def tables_of(job: Job, pass_number: int, start: int = 0) -> Iterator[pa.Table]:
    """Yield a pass's saved results, from the row `start` on."""
    parts = job.parts.filter(pass_number=pass_number).values_list("start", "rows", "file")
    for first, rows, name in parts:
        if first + rows > start:
            yield read_part(job.uid, name).slice(max(start - first, 0))


def read_part(uid: str, name: str) -> pa.Table:
    return pa.ipc.open_stream(b"".join(files.blocks(uid, name))).read_all()


class EarlierPass:
    """Reads the previous pass's results in order, so that a retry can reuse the good ones."""

    def __init__(self, job: Job, start: int) -> None:
        self._tables = tables_of(job, job.passes - 1, start)
        self._buffered: list[pa.Table] = []

    def take(self, count: int) -> pa.Table:
        """Return the results of the next `count` rows."""
        while sum(map(len, self._buffered)) < count:
            self._buffered.append(next(self._tables))
        table = pa.concat_tables(self._buffered)
        self._buffered = [table.slice(count)]
        return table.slice(0, count)
