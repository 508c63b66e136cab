"""Sends a job's rows to `dispatch`, from the feeder's threads to an event loop."""

import asyncio
import threading
from concurrent.futures import Future
from functools import partial

from django.conf import settings

from batchline.core.data.items import Items
from batchline.core.names import Ref
from batchline.core.versions import Version
from inference.models import Job
from inference.serving.context import serving_context
from inference.serving.dispatch import dispatch
from inference.serving.dispatch_request import JOB, DispatchRequest, Origin
from registry.versions.pipelines import current_plan
from registry.versions.resolve import resolve

# A data set's rows are not recorded as traffic, since every viewer may read the failed items.
_EVALUATION = Origin(JOB.lane)


class JobSender:
    """Owns an event loop, in a thread of its own, on which jobs' rows are dispatched."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="job-sender", daemon=True).start()

    def send(self, job: Job, version: Version, items: Items, first_row: int) -> Future[Items]:
        """Queue the rows that start at `first_row`, and return a future of their results.

        A full queue or an absent Redis is waited out, however long that takes. If the future is
        cancelled, rows that have not started never run.
        """
        request = DispatchRequest(
            _EVALUATION if job.is_evaluation else JOB,
            version,
            items,
            # A share of the queue of its own, so that its key's stored requests keep theirs.
            # Its use is that key's, even if the job is deleted before the use is recorded.
            f"job-{job.uid}/{job.owner}",
            settings.BATCHLINE_REQUEST_TIMEOUT_SECONDS * 1000,
            job.options.outputs,
            retries=True,
            renew=partial(_renew, job),
            first_index=first_row,
        )
        return asyncio.run_coroutine_threadsafe(_run(request), self._loop)

    def close(self) -> None:
        async def close() -> None:
            await serving_context().close()

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)


async def _run(request: DispatchRequest) -> Items:
    await dispatch(request)
    return request.results


async def _renew(job: Job, request: DispatchRequest) -> None:
    """Look the version up again, since its batching and pool may be edited while a job runs."""
    registry_cache = serving_context().registry_cache
    await registry_cache.sync()
    if job.steps:
        pinned = tuple(job.steps.items())
        request.plan = await registry_cache.get(
            current_plan, job.model_name, job.version_number, pinned
        )
    else:
        request.version = await registry_cache.get(resolve, Ref(job.model_name, job.version_number))
