"""Gives the CLI direct access to the jobs of the local home, without the HTTP API."""

import tempfile
from pathlib import Path
from typing import IO, Any

from batchline.codecs.files.folders import as_one_file, is_bucket_url
from batchline.core.errors import NotFound, Unavailable
from batchline.store.connection import REDIS_ERRORS
from inference.jobs import lifecycle
from inference.jobs.describe import JobData, describe_job
from inference.jobs.options import read_options
from inference.models import Job
from registry.redis_client import from_each


class LocalJobs:
    """Offers the same calls as a client's `jobs`. Anyone who can open the home may use any job."""

    def create(
        self, ref: str, path: Path | str, *, callback_url: str = "", **fields: Any
    ) -> JobData:
        url = {"input_url": path} if is_bucket_url(path) else {}
        options, maker = read_options(fields | url), lifecycle.Maker("cli")
        check_redis()
        if url:
            return describe_job(lifecycle.create_job(ref, [], options, maker, callback_url))
        with as_one_file(Path(path)) as one, one.open("rb") as file:
            sent = [(one.name, file)]
            return describe_job(lifecycle.create_job(ref, sent, options, maker, callback_url))

    def get(self, id: str) -> JobData:
        return describe_job(_find(id))

    def download(self, id: str, target: Path | IO[bytes]) -> None:
        """Write a job's output to a path or an open file. A path gets it whole or not at all."""
        if not isinstance(target, Path):
            _, blocks = lifecycle.open_output(_find(id))
            return target.writelines(blocks)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            with (part := Path(folder) / "part").open("wb") as file:
                self.download(id, file)
            part.replace(target)

    def cancel(self, id: str) -> JobData:
        lifecycle.cancel(job := _find(id))
        return describe_job(job)


def check_redis() -> None:
    """Raise Unavailable if Redis is away, since a new job would then wait for ever."""
    try:
        from_each(lambda client: client.ping())
    except REDIS_ERRORS:
        raise Unavailable("Redis cannot be reached; start `batchline up`") from None


def _find(id: str) -> Job:
    job = Job.objects.filter(uid=id).first()
    if job is None:
        raise NotFound("no such job: it has expired or was deleted")
    return job
