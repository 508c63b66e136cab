"""Drives the queues through a real producer and consumer, with no web process or worker."""

import asyncio
from functools import cache

import msgspec
import numpy as np

from batchline.core.config.version_config import Batching, VersionConfig
from batchline.core.data.items import Block, Items
from batchline.core.versions import Version
from batchline.store import keys
from batchline.store.connection import connect_async
from batchline.store.membership import Membership, survey
from batchline.store.queue import messages
from batchline.store.queue.consumer import Consumer
from batchline.store.queue.producer import Producer
from batchline.store.queue.settlements import Settlement
from batchline.store.queue.submissions import StorageRecord, Submission
from batchline.store.results.stored_requests import StoredHeader, decode_request
from batchline.store.scripts import PRESENCE, SWEEP

WEB = "web1"
LANES = ["live", "background", "shadow"]


@cache
def version(uid="m", pool="default", **batching):
    """Return one object for equal arguments, as the producer groups requests by that."""
    return Version(uid, uid, 1, VersionConfig(batching=Batching(**batching), pool=pool))


def stored(items=1, **fields):
    """Return the record of a stored request of this many items."""
    header = StoredHeader("m", 1, [str(index) for index in range(items)])
    return StorageRecord(msgspec.msgpack.encode(header), 60_000, **fields)


def request(id, items=1, *, to=None, width=1, key="k", timeout_ms=60_000, **fields):
    """Return the arguments of a Submission, which can be made only inside an event loop."""
    block = Block(list(range(items)), {"x": np.ones((items, width), np.float32)})
    given = {"id": id, "version": to or version(), "items": Items(items, [block]), "outputs": ()}
    return given | {"key": key, "timeout_ms": timeout_ms} | fields


def requests_in(entries):
    claimed = [work for entry in entries for work in entry.work]
    return [request for work in claimed for request, _ in work.recipients(work.block.indexes)]


def answered(claim, value=1.0, seconds=0.0):
    """Return the settlement that gives each claimed item the output `y = value`."""
    settlement = Settlement(claim.queue, [entry.id for entry in claim.entries])
    settlement.seconds = seconds
    for entry in claim.entries:
        for work in entry.work:
            settlement.succeed(work, work.block.indexes, {"y": np.full(len(work.block), value)})
    return settlement


class Queues:
    def __init__(self, client, url):
        self.client = client
        self._loop = asyncio.Runner()
        self._async_client = connect_async(url)
        self.producer = Producer(self._async_client, WEB)
        self._jobs = [self._loop.get_loop().create_task(job) for job in self.producer.jobs()]
        self._consumers = []
        PRESENCE.run(client, {"address": WEB, "lease": 240_000})

    def close(self):
        for consumer in self._consumers:
            consumer.close()
        for job in self._jobs:
            job.cancel()
        self._loop.run(asyncio.wait(self._jobs))
        self._loop.run(self._async_client.aclose())
        self._loop.close()

    def send_together(self, *requests):
        """Send requests in one turn of the loop, and return their submissions once decided."""

        async def send():
            submissions = [Submission(**fields) for fields in requests]
            for submission in submissions:
                self.producer.send(submission)
            return submissions

        submissions = self._loop.run(send())
        self.run_until(lambda: all(s.entry_ids or s.done.done() for s in submissions))
        return submissions

    def send(self, *args, **fields):
        """Send one request, and raise its refusal."""
        (submission,) = self.send_together(request(*args, **fields))
        if submission.done.done():
            submission.done.result()
        return submission

    def abandon(self, submission, only=()):
        def states():
            return self.client.hgetall(keys.entries(submission.queue))

        before = states()
        self.producer.abandon(submission, only)
        self.run_until(lambda: states() != before)

    def run_until(self, condition):
        async def wait():
            async with asyncio.timeout(30):
                while not condition():
                    await asyncio.sleep(0.001)

        self._loop.run(wait())

    def consumer(self, name="c1", pool="default", loaded=None, **options):
        """Register a consumer. `loaded` maps each uid to the number of items to claim at once."""
        Membership(self.client, name).register(pool, {"m": 64} if loaded is None else loaded)
        self._consumers.append(Consumer(self.client, name, pool, **options))
        return self._consumers[-1]

    def end_lease(self, name):
        self.client.zadd(f"{keys.PREFIX}consumers", {name: 0})

    def sweep(self, recover=True, idle=60_000):
        """Sweep as if the interval since the last pass were over. Return the dead consumers."""
        self.client.delete(f"{keys.PREFIX}sweeping")
        return SWEEP.run(self.client, {"interval": 60_000, "idle": idle, "recover": recover})

    def depth(self):
        """Return the items and the bytes that all the queues hold."""
        depths = survey(self.client)[1]
        return sum(depth.items for depth in depths), sum(depth.bytes for depth in depths)

    def replies(self):
        sent = self.client.lrange(keys.replies(WEB), 0, -1)
        return [outcome for each in sent for outcome in messages.decode_outcomes(each).outcomes]

    def results(self, id):
        """Return each item of a stored request as its `y`, its error's code, or None."""
        rows = decode_request(self.client.hgetall(keys.request(id)))[1].rows()
        return [row["y"].item() if isinstance(row, dict) else row and row.code for row in rows]

    def keys(self, pattern):
        return sorted(self.client.keys(keys.PREFIX + pattern))
