"""Runs whole files as jobs, through a server's jobs API. A job is returned as a dict."""

import builtins
import math
import os
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import httpx
import msgspec

from batchline.client.base_connection import CONNECT_SECONDS, BaseConnection
from batchline.client.blocking import blocking
from batchline.client.connection import Connection
from batchline.client.inputs import as_names, idempotency_header
from batchline.codecs.files.folders import as_one_file, is_bucket_url
from batchline.core.errors import RetryLater, encodable

Job = dict[str, Any]


class AsyncRemoteJobs:
    """Creates, follows and downloads a server's jobs. It is `AsyncClient.jobs`."""

    def __init__(self, connection: BaseConnection) -> None:
        self._connection = connection

    async def create(
        self,
        /,
        ref: str,
        path: str | os.PathLike[str] | None = None,
        progress: Callable[[int], object] | None = None,
        *,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Job:
        """Upload a file or a folder, and return the new job.

        The server itself reads a `path` in `s3://`. With the option `from_job`, give no path.
        `options` are the fields of the jobs API. `progress` is called with each count of bytes
        sent.
        """
        from tqdm.utils import CallbackIOWrapper

        form: dict[str, Any] = {"model": ref}
        form |= {name: v for name, v in options.items() if v is not None}
        for name in form.keys() & {"keep", "columns", "outputs"}:
            form[name] = as_names(form[name])
        if not isinstance(parameters := form.get("parameters", ""), str):
            form["parameters"] = msgspec.json.encode(parameters).decode()
        with ExitStack() as cleanup:
            if path is None or is_bucket_url(path):
                # A field with no file's name, which also makes the form a multipart one.
                files: Any = {"input_url": (None, path or form.pop("input_url", ""))}
            else:
                source = await self._connection.in_thread(
                    lambda: cleanup.enter_context(as_one_file(Path(path)))
                )
                file = cleanup.enter_context(source.open("rb"))
                counted = CallbackIOWrapper(progress, file) if progress else file
                files = {"file": (encodable(source.name), counted)}
            return await self._ask(
                "POST",
                "jobs",
                repeatable=True,
                data=form,
                files=files,
                headers=idempotency_header(idempotency_key),
                timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            )

    async def get(self, job_id: str) -> Job:
        """Return a job with its status and progress."""
        return await self._ask("GET", _route(job_id))

    async def list(self) -> builtins.list[Job]:
        """Return all the jobs that this key can see."""
        jobs: dict[str, Job] = {}
        offset, more = 0, True
        while more:
            page = await self._ask("GET", "jobs", params={"limit": 1000, "offset": offset})
            jobs |= {job["id"]: job for job in page["results"]}
            offset, more = offset + len(page["results"]), bool(page["next"])
        return [*jobs.values()]

    async def wait(
        self,
        job_id: str,
        timeout: float | None = None,
        progress: Callable[[Job], object] | None = None,
    ) -> Job:
        """Wait until a job is done, failed or cancelled, and return it.

        Raise TimeoutError after `timeout` seconds. `progress` is called with the job after each
        poll.
        """
        started = time.monotonic()
        limit = math.inf if timeout is None else timeout
        while True:
            job = await self.get(job_id)
            if progress:
                progress(job)
            if job["status"] not in ("pending", "running"):
                return job
            waited = time.monotonic() - started
            if waited >= limit:
                raise TimeoutError(f"the job {job_id} is still {job['status']}")
            await self._connection.sleep(min(0.05 + waited / 20, 1, limit - waited))

    async def cancel(self, job_id: str) -> Job:
        """Cancel a job, and return it."""
        return await self._ask("POST", f"{_route(job_id)}/cancel")

    async def retry(self, job_id: str) -> Job:
        """Run the failed rows again, or resume a cancelled job."""
        return await self._ask("POST", f"{_route(job_id)}/retry")

    async def delete(self, job_id: str) -> None:
        """Delete a job with its files."""
        await self._connection.ask("DELETE", _route(job_id))

    async def download(self, job_id: str, target: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write a done job's output. At a path, the file appears whole or not at all."""
        if not isinstance(target, str | os.PathLike):
            return await self._write(job_id, target, rewind=False)
        part = Path(target).with_name(f".{secrets.token_hex(8)}.part")
        try:
            with part.open("wb") as file:
                await self._write(job_id, file, rewind=True)
            part.replace(target)
        finally:
            part.unlink(missing_ok=True)

    async def _write(self, job_id: str, file: IO[bytes], rewind: bool) -> None:
        failures, begun = 0, False
        while True:
            try:
                async with aclosing(
                    self._connection.chunks("GET", f"{_route(job_id)}/output")
                ) as chunks:
                    async for chunk in chunks:
                        begun = True
                        file.write(chunk)
                return
            except RetryLater as error:
                if begun and not rewind:
                    raise
                await self._connection.back_off(error, failures)
                failures += 1
                if begun:
                    file.seek(0)
                    file.truncate()

    async def _ask(self, method: str, path: str, **request: Any) -> Job:
        return dict(await self._connection.ask(method, path, **request))


class RemoteJobs:
    """Offers the calls of `AsyncRemoteJobs` as blocking ones. It is `Client.jobs`."""

    def __init__(self, connection: Connection) -> None:
        self._async = AsyncRemoteJobs(connection)

    create = blocking(AsyncRemoteJobs.create)
    get = blocking(AsyncRemoteJobs.get)
    list = blocking(AsyncRemoteJobs.list)
    wait = blocking(AsyncRemoteJobs.wait)
    cancel = blocking(AsyncRemoteJobs.cancel)
    retry = blocking(AsyncRemoteJobs.retry)
    delete = blocking(AsyncRemoteJobs.delete)
    download = blocking(AsyncRemoteJobs.download)


def _route(job_id: str) -> str:
    return f"jobs/{quote(job_id, safe='', errors='replace')}"
