"""A job's results so far, saved in order as parts. A feeder's successor begins after the last."""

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

_PART_BYTES = 2 * 2**20
# A part is saved at least this often; more seldom as the job goes on, to keep their number down.
_FIRST_SECONDS, _LONGEST_SECONDS = 1, 30


class Dismissed(Exception):
    """The job was cancelled or deleted, or another feeder has it."""


class Parts:
    """Of the job's present pass. `mine` finds the job only while this feeder holds it."""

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
        self._held: list[pa.Table] = []
        self._held_bytes = 0
        self._began = self._saved_at = time.monotonic()

    def add(self, table: pa.Table) -> None:
        self._held.append(table)
        self._held_bytes += table.nbytes
        self.rows += len(table)
        self.error_counts = self.error_counts + Counter(table[ERROR_CODE].drop_null().to_pylist())
        self.save_if_due()

    def save_if_due(self) -> None:
        now = time.monotonic()
        interval = min(_FIRST_SECONDS + (now - self._began) / 50, _LONGEST_SECONDS)
        if self._held_bytes >= _PART_BYTES or now - self._saved_at >= interval:
            self.save()

    def save(self) -> None:
        if not self._held:
            return
        content, name = io.BytesIO(), files.fresh_name("part")
        table = pa.concat_tables(self._held).combine_chunks()
        with pa.ipc.new_stream(content, table.schema) as writer:
            writer.write_table(table)
        files.save(self._job.uid, name, content)
        with transaction.atomic():
            if not self._mine.update(crashes=0):
                raise Dismissed
            JobPart.objects.create(
                job=self._job,
                pass_number=self._job.passes,
                start=self._saved,
                rows=len(table),
                error_counts=self.error_counts - self._saved_counts,
                file=name,
            )
        self._saved, self._saved_counts = self.rows, self.error_counts
        self._held, self._held_bytes, self._saved_at = [], 0, time.monotonic()


@transaction.atomic
def upgrade(job: Job, mine: QuerySet[Job]) -> None:
    """Bring a job of format 1 to the present one, by starting it again from its first row.

    Its parts number their rows without the empty ones, and may hold answers to misread cells. In
    that format, a job with no `columns` states that its file's columns are in the model's order.
    """
    options = replace(job.options, columns=job.options.columns or IN_ORDER)
    text = msgspec.json.encode(options).decode()
    if not mine.update(
        format=JOB_FORMAT, options_json=text, passes=1, rows=None, done_rows=0, error_counts={}
    ):
        raise Dismissed
    job.parts.all().delete()
    job.refresh_from_db()


def tables_of(job: Job, pass_number: int, start: int = 0) -> Iterator[pa.Table]:
    """A pass's results, from the row `start` on."""
    parts = job.parts.filter(pass_number=pass_number).values_list("start", "rows", "file")
    for first, rows, name in parts:
        if first + rows > start:
            table = pa.ipc.open_stream(b"".join(files.blocks(job.uid, name))).read_all()
            yield table.slice(max(start - first, 0))


class EarlierPass:
    """The results that a retry builds on, handed out as its rows come up."""

    def __init__(self, job: Job, start: int) -> None:
        self._tables = tables_of(job, job.passes - 1, start)
        self._held: list[pa.Table] = []

    def take(self, count: int) -> pa.Table:
        while sum(map(len, self._held)) < count:
            self._held.append(next(self._tables))
        table = pa.concat_tables(self._held)
        self._held = [table.slice(count)]
        return table.slice(0, count)
