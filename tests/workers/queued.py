"""Puts items on a real queue, for tests of a worker's parts that run no web process."""

import asyncio

from django.conf import settings

from batchline.core.data.checks import check_rows
from batchline.core.request_ids import new_id
from batchline.store.connection import connect_async
from batchline.store.queue.producer import Producer
from batchline.store.queue.submissions import StorageRecord, Submission


def enqueue(version, *rows, lane="live"):
    """Queue the rows as one stored request, and return its id."""

    async def send():
        async with connect_async(settings.BATCHLINE_REDIS_URL) as client:
            producer = Producer(client, "nobody")
            jobs = [asyncio.create_task(job) for job in producer.jobs()]
            items, record = check_rows(version.signature, rows), StorageRecord(b"{}", 600_000)
            submission = Submission(
                new_id(), version, items, (), 600_000, "key", lane=lane, record=record
            )
            producer.send(submission)
            await submission.done
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)
            return submission.id

    return asyncio.run(send())
