"""A job's way into the queues: the hub, on an event loop in a thread of its own."""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from django.conf import settings

from batchline.core.data.items import Block, Items
from batchline.core.errors import RetryLater, TooLarge
from batchline.core.names import Ref
from batchline.store.queue.submissions import Submission, new_id
from inference.models import Job
from inference.observability.metrics import count_results
from inference.pipelines.run import Run, RunContext, without
from inference.serving.context import serving_context
from registry.versions.pipelines import current_plan
from registry.versions.resolve import resolve

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1


class JobSender:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="hub", daemon=True).start()

    def send(self, job: Job, outputs: tuple[str, ...], items: Items) -> Future[Items]:
        """A result for each item. If it is cancelled, those that have not started never run."""
        return asyncio.run_coroutine_threadsafe(_QueuedRows(job, outputs, items).run(), self._loop)

    def close(self) -> None:
        async def close() -> None:
            await serving_context().close()

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)


class _QueuedRows:
    def __init__(self, job: Job, outputs: tuple[str, ...], items: Items) -> None:
        self._job = job
        self._outputs = outputs
        self._blocks = items.blocks
        self._results = Items(items.count, [], dict(items.errors))
        self._done: set[int] = set()

    async def run(self) -> Items:
        await self._persist(self._blocks)
        count_results(serving_context().counters.of(self._job.ref), self._results)
        return self._results

    async def _persist(self, blocks: Sequence[Block]) -> None:
        """Wait out a full queue, and send again whatever a Redis that was away has lost."""
        pause = _FIRST_PAUSE_SECONDS
        while blocks:
            try:
                with suppress(RetryLater):
                    return await self._offer(blocks)
            except TooLarge as error:
                indexes = [index for block in blocks for index in block.indexes]
                if len(indexes) == 1:
                    return self._take(Items(1, [], {indexes[0]: error.bare()}))
                await self._persist(without(blocks, set(indexes[1::2])))
            blocks = without(blocks, self._done)
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    async def _offer(self, blocks: Sequence[Block]) -> None:
        job, registry_cache = self._job, serving_context().registry_cache
        seconds = settings.BATCHLINE_REQUEST_TIMEOUT_SECONDS
        # A share of the queue of its own, so that its key's stored requests keep theirs.
        key = f"job-{job.uid}"
        # The version's batching and pool may have been edited.
        await registry_cache.sync()
        if job.steps:
            pinned = tuple(job.steps.items())
            plan = await registry_cache.get(
                current_plan, job.model_name, job.version_number, pinned
            )
            run_context = RunContext(key, time.monotonic() + seconds, "background")
            await Run(plan, run_context, self._take).run(blocks)
            return
        version = await registry_cache.get(resolve, Ref(job.model_name, job.version_number))
        items = Items(self._results.count, list(blocks))
        submission = Submission(
            new_id(), version, items, self._outputs, seconds * 1000, key, lane="background"
        )
        try:
            await serving_context().run(submission)
        finally:
            self._take(submission.results)

    def _take(self, results: Items) -> None:
        for block in results.blocks:
            names = self._outputs or block.tensors
            tensors = {name: block.tensors[name] for name in names if name in block.tensors}
            self._results.blocks.append(Block(block.indexes, tensors))
            self._done.update(block.indexes)
        self._results.errors.update(results.errors)
        self._done.update(results.errors)
