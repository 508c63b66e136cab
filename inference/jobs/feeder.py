"""Runs one job: reads its rows, queues them a piece at a time, and saves their results in order."""

import dataclasses
import logging
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from django.conf import settings
from django.db import DatabaseError, InterfaceError, connection
from django.db.models import QuerySet
from django.utils import timezone
from msgspec.structs import replace

from batchline.core.data.items import Items, without
from batchline.core.data.transcription import transcribes
from batchline.core.errors import BatchlineError, RetryLater
from batchline.core.names import Ref, parse_ref
from batchline.core.system.disk import DiskFull
from batchline.store.connection import REDIS_ERRORS
from inference.jobs import buckets, files, lifecycle, writers
from inference.jobs.feeders import leased_by
from inference.jobs.parts import EarlierPass, LeaseLost, Parts, tables_of, upgrade
from inference.jobs.readers import read_rows
from inference.jobs.readers.rows import Chunk, OutputDialect, Reading, Rows
from inference.jobs.results import ERROR_CODE, render
from inference.jobs.sender import JobSender
from inference.jobs.window import JobWindow
from inference.models import Job
from inference.quality.drift import reference
from inference.quality.evaluation import datasets, scoring
from inference.quality.evaluation import lifecycle as evaluations
from inference.usage.job_storage import check_room, save_counted
from registry.artifacts.ownership import may_delete
from registry.artifacts.storage import bucket_errors
from registry.models import Evaluation
from registry.models.fields import storable
from registry.redis_client import workers_of
from registry.versions.pools import why_unserved
from registry.versions.resolve import resolve

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 0.4
_BEATS_PER_SURVEY = 5

scoring.rows_ran.connect(reference.keep_profiles)


def feed(job: Job, sender: JobSender) -> None:
    """Run a job whose lease this process holds, until the job ends or the lease is lost.

    An error fails the job, unless it is temporary. The job then resumes from its last saved part.
    """
    mine = leased_by(job.lease_owner).filter(pk=job.pk)
    try:
        if job.format == 1:
            upgrade(job, mine)
        (_EvaluationFeeder if job.is_evaluation else _Feeder)(job, mine, sender).run()
    except LeaseLost:
        logger.info("stopped feeding a job", extra={"job": job.uid})
    except DiskFull as error:
        # A job that waited would fill the disk again at each attempt.
        lifecycle.fail(mine, BatchlineError(f"{error}, and then retry this job"))
    except (RetryLater, DatabaseError, InterfaceError) as error:
        # Its lease lapses, and it goes on from its last part.
        logger.warning("a job must wait: %s", error, extra={"job": job.uid})
        connection.close()
        mine.update(warning=str(error) if isinstance(error, RetryLater) else "")
    except BatchlineError as error:
        lifecycle.fail(mine, error)
    except Exception:
        logger.exception("a job failed", extra={"job": job.uid})
        lifecycle.fail(mine, BatchlineError("an unexpected error; see the server's log"))
    if job.is_evaluation:
        evaluations.clean_up()


class _Sent(NamedTuple):
    """A piece of the file whose rows are queued. `start` is the index of its first row."""

    chunk: Chunk
    start: int
    results: Future[Items]
    # In a retry, what these rows gave before.
    earlier: pa.Table | None


class _Feeder:
    """One run of a job. `mine` is a query that finds the job only while this feeder leases it."""

    def __init__(self, job: Job, mine: QuerySet[Job], sender: JobSender) -> None:
        self._job = job
        self._mine = mine
        self._sender = sender
        self._options = job.options
        self._version = resolve(Ref(job.model_name, job.version_number))
        signature = self._version.signature
        specs = {spec.name: spec for spec in signature.all_outputs}
        asked = [specs[name] for name in dict.fromkeys(self._options.outputs)]
        self._outputs = asked or signature.outputs
        self._parts = Parts(job, mine)
        self._window = JobWindow(self._version.config.batching, time.monotonic())
        self._window.leaves_room = transcribes(self._version.signature)
        self._sent: deque[_Sent] = deque()
        self._result_bytes = 0.0
        self._over = threading.Event()
        # The parts of a job of format 2 have no version and keep no ids, and all must be alike.
        self._is_current = job.format > 2
        self._rate: float | None = None
        self._began, self._rows_before = time.monotonic(), self._parts.rows

    def run(self) -> None:
        heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        heart.start()
        try:
            if self._parts.rows != self._job.rows:
                self._run_rows()
            self._write_output()
        finally:
            self._over.set()
            for sent in self._sent:
                sent.results.cancel()
            heart.join()

    def _run_rows(self) -> None:
        job = self._job
        buckets.check_vacant(self._options, job.uid)
        with files.workspace(job.lease_owner) as folder:
            rows = self._read(folder)
            job.dialect = rows.dialect._asdict() if self._is_current else {}
            self._began = time.monotonic()
            self._update(
                status=Job.Status.RUNNING,
                started_at=job.started_at or timezone.now(),
                rows=rows.count,
                dialect=job.dialect,
                notes=[storable(note) for note in rows.notes],
            )
            earlier = EarlierPass(job, self._parts.rows) if job.passes > 1 else None
            for start, piece in self._pieces(rows.chunks):
                while self._sent and (
                    self._sent[0].results.done()
                    or start + len(piece) - self._parts.rows > self._window.rows
                ):
                    self._collect()
                self._send(start, piece, earlier.take(len(piece)) if earlier else None)
        while self._sent:
            self._collect()
        self._parts.save()
        if self._parts.rows != rows.count:
            raise BatchlineError(f"the file declares {rows.count} rows, but has {self._parts.rows}")

    def _read(self, folder: Path) -> Rows:
        job = self._job
        path = files.local_copy(job.uid, job.input, folder) if job.input else self._fetch(folder)
        return read_rows(path, self._reading(folder))

    def _reading(self, folder: Path, label: str = "") -> Reading:
        limits, unpacked = settings.BATCHLINE_LIMITS, settings.BATCHLINE_MAX_UNPACKED_BYTES
        signature = self._version.signature
        return Reading(signature, self._options, limits, unpacked, folder, self._is_current, label)

    def _fetch(self, folder: Path) -> Path:
        """Copy the input from its bucket to the store, so that a resumed job has the same rows."""
        path, name = folder / "fetched", files.fresh_name(files.INPUT)
        with bucket_errors(), path.open("w+b") as file:
            self._options = replace(self._options, input_format=buckets.fetch(self._options, file))
            save_counted(self._job, self._mine, name, file)
        self._update(input=name, options_json=msgspec.json.encode(self._options).decode())
        self._job.input = name
        return path

    def _pieces(self, chunks: Iterator[Chunk]) -> Iterator[tuple[int, Chunk]]:
        """Yield the rows that are not saved yet, in pieces, each with its first row's index."""
        resume_at, start = self._parts.rows, 0
        for chunk in chunks:
            self._check_lease()
            row_bytes = chunk.tensor_bytes() / len(chunk)
            at = max(resume_at - start, 0)
            while at < len(chunk):
                self._window.row_bytes = max(row_bytes, self._result_bytes, 1)
                piece = chunk.slice(at, at + self._window.piece_rows)
                yield start + at, piece
                at += len(piece)
            start += len(chunk)

    def _send(self, start: int, piece: Chunk, earlier: pa.Table | None) -> None:
        items = piece.items
        if earlier is not None:
            succeeded = set(np.flatnonzero(earlier[ERROR_CODE].is_null()).tolist())
            errors = {at: error for at, error in items.errors.items() if at not in succeeded}
            items = Items(items.count, without(items.blocks, succeeded), errors)
        results = self._sender.send(self._job, self._version, items, start)
        self._sent.append(_Sent(piece, start, results, earlier))

    def _collect(self) -> None:
        """Wait for the oldest piece, and add its results to the parts."""
        chunk, start, results, earlier = self._sent[0]
        while not wait([results], _BEAT_SECONDS).done:
            self._check_lease()
            self._parts.save_if_due()
        self._sent.popleft()
        version = self._job.ref if self._is_current else ""
        table = render(chunk, results.result(), start, self._outputs, self._options.format, version)
        if earlier is not None:
            again = np.asarray(earlier[ERROR_CODE].is_valid())
            order = np.arange(len(chunk)) + again * len(chunk)
            table = pa.concat_tables([earlier, table]).take(order)
        self._result_bytes = table.nbytes / len(table)
        self._window.observe(len(table), time.monotonic())
        self._parts.add(table)
        # A retry passes over most rows without running them.
        if earlier is None:
            self._rate = (self._parts.rows - self._rows_before) / (time.monotonic() - self._began)

    def _write_output(self) -> None:
        job, name = self._job, files.fresh_name("output")

        def tables() -> Iterator[pa.Table]:
            for table in tables_of(job, job.passes):
                self._check_lease()
                yield table

        self._update(status=Job.Status.RUNNING, **self._progress())
        # Only a retry needs the input and the parts. The spare files are listed before the job
        # ends, so that they cannot include the files of a retry.
        needed = job.parts.filter(pass_number=job.passes if self._parts.error_counts else 0)
        sizes = files.sizes(job.uid)
        spare = sizes.keys() - set(needed.values_list("file", flat=True))
        spare -= {job.input} if self._parts.error_counts else set()
        with bucket_errors(), tempfile.TemporaryFile(dir=files.scratch()) as file:
            writers.write(tables(), self._options.format, file, OutputDialect(**job.dialect))
            growth = file.seek(0, os.SEEK_END) - sum(sizes[each] for each in spare)
            check_room(job, growth)
            files.save(job.uid, name, file)
            if self._options.output_url:
                self._update(**self._progress())
                buckets.put(self._options, job.uid, file)
        ending = {"output": name, "stored_bytes": sum(sizes.values()) + growth}
        if not lifecycle.end(self._mine, Job.Status.DONE, **ending, **self._progress()):
            raise LeaseLost
        job.parts.filter(pass_number__lte=job.passes).exclude(pk__in=needed).delete()
        if may_delete():
            files.delete(job.uid, spare)

    def _progress(self) -> dict[str, Any]:
        rate = {"rate": self._rate} if self._rate else {}
        return {"done_rows": self._parts.rows, "error_counts": self._parts.error_counts} | rate

    def _update(self, **fields: Any) -> None:
        if not self._mine.update(**fields):
            raise LeaseLost

    def _check_lease(self) -> None:
        if self._over.is_set():
            raise LeaseLost

    def _beat(self) -> None:
        """Renew the lease and report progress, however long a read or a batch takes."""
        beats = 0
        while not self._over.is_set():
            try:
                surveyed = {} if beats % _BEATS_PER_SURVEY else {"warning": self._survey_workers()}
                self._update(
                    leased_until=timezone.now() + Job.LEASE, **self._progress(), **surveyed
                )
            except LeaseLost:
                self._over.set()
            except (DatabaseError, InterfaceError):
                connection.close()
            beats += 1
            self._over.wait(_BEAT_SECONDS)
        connection.close()

    def _survey_workers(self) -> str:
        """Size the window for the running workers, and return why the job waits, if it does."""
        try:
            versions = [
                resolve(parse_ref(ref)) for ref in self._job.steps.values() or [self._job.ref]
            ]
        except BatchlineError as error:
            return str(error)
        pools = {version.config.pool for version in versions if not version.inspection.graph}
        self._window.batching = min(
            (version.config.batching for version in versions), key=lambda b: b.max_queued_items
        )
        with suppress(*REDIS_ERRORS):
            self._window.workers = len(workers_of(pools))
        return next(filter(None, map(why_unserved, sorted(pools))), "")


class _EvaluationFeeder(_Feeder):
    """One run of an evaluation's job, which reads a data set and ends with metrics, not a file."""

    def __init__(self, job: Job, mine: QuerySet[Job], sender: JobSender) -> None:
        super().__init__(job, mine, sender)
        found = Evaluation.objects.select_related("version", "dataset__artifact")
        evaluation = found.filter(uid=job.uid).first()
        if evaluation is None or evaluation.dataset is None:
            raise LeaseLost
        self._evaluation, self._file = evaluation, evaluation.dataset.artifact

    def _read(self, folder: Path) -> Rows:
        label = self._evaluation.label
        rows = read_rows(datasets.local_copy(self._file, folder), self._reading(folder, label))
        if not label:
            return rows
        scoring.check_rows(rows.count)

        def renamed(chunk: Chunk) -> Chunk:
            kept = zip((scoring.LABEL, scoring.GROUP), chunk.kept.values(), strict=False)
            return dataclasses.replace(chunk, kept=dict(kept))

        return dataclasses.replace(rows, chunks=map(renamed, rows.chunks))

    def _write_output(self) -> None:
        job = self._job

        def end_job() -> None:
            if not lifecycle.end(self._mine, Job.Status.DONE, **self._progress()):
                raise LeaseLost

        self._update(status=Job.Status.RUNNING, **self._progress())
        job.refresh_from_db(fields=["notes", "rows"])
        with files.workspace(job.lease_owner) as folder:
            path = datasets.local_copy(self._file, folder)
            scoring.finish(self._evaluation, job, path, tables_of(job, job.passes), end_job)
