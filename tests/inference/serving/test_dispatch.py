"""`dispatch` on a real Redis, with a consumer in the test that doubles each item's number."""

import asyncio
from contextlib import closing, suppress

import numpy as np
import pytest
from msgspec.structs import replace

from batchline.core.config.version_config import Batching
from batchline.core.data.items import Block, Items
from batchline.core.errors import InvalidInput, ModelError, Overloaded, TooLarge
from batchline.store.epoch import read_epoch
from batchline.store.membership import Membership, survey
from batchline.store.queue.consumer import Consumer
from batchline.store.queue.producer import Producer, StaleEpoch
from batchline.store.queue.settlements import Settlement
from batchline.store.telemetry.counters import read_counts
from batchline.store.telemetry.failure_log import read_failures
from inference.serving.context import serving_context
from inference.serving.dispatch import dispatch
from inference.serving.dispatch_request import (
    GATE,
    JOB,
    LIVE,
    PIPELINE_GATE,
    SHADOW,
    STORED,
    STORED_PIPELINE,
    DispatchRequest,
)
from tests.inference.pipelines.graphs import Models, step
from tests.store.queues import LANES, stored
from tests.support.processes import wait_until

FAILS = 13
MODELS = Models().add("a", ["x"], ["y"]).add("b", ["y"], ["z"])
CHAIN = MODELS.plan([step("a"), step("b", "a")], "b")


def request(origin, *values, to=MODELS["a"], invalid=0, timeout_ms=60_000, **fields):
    """The last `invalid` items are invalid ones."""
    count = len(values)
    blocks = [Block(list(range(count)), {"x": np.array(values, np.float32)})] if values else []
    errors = {count + n: InvalidInput("not a number", "x") for n in range(invalid)}
    version = fields["plan"].version if "plan" in fields else to
    items = Items(count + invalid, blocks, errors)
    return DispatchRequest(origin, version, items, "k", timeout_ms, **fields)


def limited(**batching):
    return replace(MODELS["a"], config=replace(MODELS["a"].config, batching=Batching(**batching)))


def outcomes(sent):
    rows = sent.results.rows()
    return [next(iter(row.values())).item() if isinstance(row, dict) else row.code for row in rows]


class Bench:
    def __init__(self, client):
        self.client, self.seen, self.paused = client, [], False
        Membership(client, "c").register("default", {"a": 64, "b": 64})
        self.consumer = Consumer(client, "c", "default")

    def run(self, coroutine):
        async def main():
            worker = asyncio.create_task(self.work())
            try:
                async with asyncio.timeout(60):
                    return await coroutine
            finally:
                worker.cancel()
                await serving_context().close()

        return asyncio.run(main())

    async def work(self):
        while True:
            await asyncio.sleep(0.002)
            if not self.paused and (claim := self.consumer.claim(LANES, None)).entries:
                settlement = Settlement(claim.queue, [entry.id for entry in claim.entries])
                for work in (work for entry in claim.entries for work in entry.work):
                    self.answer(work, settlement)
                self.consumer.settle(settlement)

    def answer(self, work, settlement):
        if work.abandoned:
            return
        ((name, values),) = work.block.tensors.items()
        self.seen += values.tolist()
        for index, value in zip(work.block.indexes, values, strict=True):
            if value == FAILS:
                settlement.fail(work, [index], ModelError("unlucky"))
            else:
                settlement.succeed(work, [index], {"y" if name == "x" else "z": value[None] * 2})

    async def queued(self, count):
        while sum(queue.items for queue in survey(self.client)[1]) != count:
            await asyncio.sleep(0.002)

    def counts(self, prefix="items:"):
        return {
            (version, field.removeprefix(prefix)): count
            for version, counts in read_counts(self.client).items()
            for field, count in counts.items()
            if field.startswith(prefix)
        }

    def logged(self):
        failures = read_failures(self.client, lambda *_: True, 100)
        return sorted((failure.version, failure.code, failure.indexes) for failure in failures)


@pytest.fixture
def bench(redis_client):
    bench = Bench(redis_client)
    with closing(bench.consumer):
        yield bench


@pytest.mark.parametrize("origin", [LIVE, JOB])
def test_each_result_is_counted_and_each_failure_logged_once(bench, origin):
    sent = request(origin, 1, FAILS, invalid=1)
    bench.run(dispatch(sent))
    assert outcomes(sent) == [2, "model_error", "invalid_input"]
    assert bench.counts() == {("a@1", code): 1 for code in ("ok", "model_error", "invalid_input")}
    assert bench.logged() == [("a@1", "invalid_input", [2]), ("a@1", "model_error", [1])]


def test_a_jobs_failures_are_logged_under_their_rows_in_the_file(bench):
    bench.run(dispatch(request(JOB, 1, FAILS, first_index=500)))
    assert bench.logged() == [("a@1", "model_error", [501])]


def test_a_stored_request_and_its_retry_are_recorded_once(bench):
    record = stored(3, idempotency="k:1", digest="d")
    first, retry = (request(STORED, 1, FAILS, invalid=1, record=record) for _ in range(2))

    async def send_twice():
        await dispatch(first)
        await dispatch(retry)
        await bench.queued(0)

    bench.run(send_twice())
    assert retry.id == first.id
    assert bench.counts() == {("a@1", code): 1 for code in ("ok", "model_error", "invalid_input")}
    assert bench.logged() == [("a@1", "invalid_input", [2]), ("a@1", "model_error", [1])]


@pytest.mark.parametrize("origin", [LIVE, JOB])
def test_a_steps_failure_is_logged_under_the_pipeline_alone(bench, origin):
    sent = request(origin, 1, FAILS, plan=CHAIN)
    bench.run(dispatch(sent))
    assert outcomes(sent) == [4, "model_error"]
    assert bench.logged() == [("p@1", "model_error", [1])]
    succeeded = {(version, "ok"): 1 for version in ("p@1", "a@1", "b@1")}
    assert bench.counts() == succeeded | {("p@1", "model_error"): 1, ("a@1", "model_error"): 1}


def test_a_stored_pipelines_run_counts_only_its_steps(bench):
    delivered = []
    bench.run(dispatch(request(STORED_PIPELINE, FAILS, plan=CHAIN, deliver=delivered.append)))
    assert [list(results.errors) for results in delivered] == [[0]]
    assert (bench.counts(), bench.logged()) == ({("a@1", "model_error"): 1}, [])


@pytest.mark.parametrize(
    ("origin", "fields"),
    [(SHADOW, {}), (GATE, {}), (SHADOW, {"plan": CHAIN}), (PIPELINE_GATE, {"plan": CHAIN})],
)
def test_shadows_and_gates_are_not_recorded_as_traffic(bench, origin, fields):
    sent = request(origin, 1, FAILS, **fields)
    bench.run(dispatch(sent))
    assert outcomes(sent) == [4 if fields else 2, "model_error"]
    assert (bench.counts(), bench.logged()) == ({}, [])


def test_a_full_queue_refuses_a_live_call_and_is_waited_out_by_a_job(bench):
    small, attempts = limited(max_queued_items=2), []

    async def renew(_):
        attempts.append(1)
        bench.paused = len(attempts) < 3

    job = request(JOB, 5, 6, to=small, retries=True, renew=renew)

    async def overfill():
        bench.paused = True
        fillers = [dispatch(request(origin, 1, 2, to=small)) for origin in (LIVE, JOB)]
        filling = asyncio.gather(*fillers)
        await bench.queued(4)
        with pytest.raises(Overloaded):
            await dispatch(request(LIVE, 3, to=small))
        await dispatch(job)
        await filling

    bench.run(overfill())
    assert outcomes(job) == [10, 12]
    assert len(attempts) >= 3
    assert sorted(bench.seen) == [1, 1, 2, 2, 5, 6]
    wait_until(lambda: list(bench.counts("refused:").values()) == [1], "one counted refusal")


def test_what_is_too_large_is_refused_or_else_halved(bench):
    small = limited(max_queued_items=2)
    with pytest.raises(TooLarge):
        bench.run(dispatch(request(LIVE, *range(7), to=small)))
    job = request(JOB, *range(7), to=small, retries=True)
    bench.run(dispatch(job))
    assert outcomes(job) == list(range(0, 14, 2))
    assert sorted(bench.seen) == list(range(7))


def test_an_item_that_is_too_large_alone_fails_alone(bench):
    job = request(JOB, 1, to=limited(max_queued_bytes=1024), retries=True)
    job.items = Items(2, [*job.items.blocks, Block([1], {"x": np.ones((1, 1000), np.float32)})])
    bench.run(dispatch(job))
    assert outcomes(job) == [2, "too_large"]


@pytest.mark.parametrize("fields", [{}, {"plan": CHAIN}])
@pytest.mark.parametrize("origin", [LIVE, JOB])
def test_cancelled_items_never_run(bench, origin, fields):
    async def cancel():
        bench.paused = True
        task = asyncio.create_task(dispatch(request(origin, 1, **fields)))
        await bench.queued(1)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        # The producer keeps its order, so once this is queued the first has been abandoned.
        later = asyncio.create_task(dispatch(request(SHADOW, 7)))
        while not any(queue.lane == "shadow" for queue in survey(bench.client)[1]):
            await asyncio.sleep(0.002)
        bench.paused = False
        await later
        await bench.queued(0)

    bench.run(cancel())
    assert (bench.seen, bench.counts()) == ([7], {})


@pytest.mark.parametrize("fields", [{}, {"plan": CHAIN}])
def test_open_items_end_at_a_hang_up_or_the_deadline(bench, fields):
    bench.paused = True
    left = request(LIVE, 1, disconnected=lambda: asyncio.sleep(0), **fields)
    late = request(LIVE, 1, timeout_ms=100, disconnected=asyncio.Event().wait, **fields)
    for sent in (left, late):
        bench.run(dispatch(sent))
    assert outcomes(left) + outcomes(late) == ["cancelled", "deadline_exceeded"]


@pytest.mark.parametrize("fields", [{}, {"plan": CHAIN}])
@pytest.mark.parametrize("values", [(), (1,)])
def test_nothing_runs_or_is_recorded_under_a_stale_epoch(bench, values, fields):
    with pytest.raises(StaleEpoch):
        bench.run(dispatch(request(LIVE, *values, invalid=1, epoch="old", **fields)))
    assert (bench.seen, bench.counts(), bench.logged()) == ([], {}, [])


def test_only_a_pipelines_first_step_carries_the_rate_and_the_epoch(bench, monkeypatch):
    epoch, carried, send = read_epoch(bench.client), [], Producer.send

    def note(producer, submission):
        carried.append((submission.version.model, submission.rate, submission.epoch))
        send(producer, submission)

    monkeypatch.setattr(Producer, "send", note)
    sent = request(LIVE, 1, plan=CHAIN, rate=1, epoch=epoch)
    bench.run(dispatch(sent))
    assert outcomes(sent) == [4]
    assert carried == [("a", 1, epoch), ("b", None, None)]


def test_a_step_that_is_too_large_refuses_a_live_call_and_is_halved_for_a_job(bench):
    models = Models(MODELS, a=limited(max_queued_items=2))
    plan = models.plan([step("a"), step("b", "a")], "b")
    with pytest.raises(TooLarge, match=r"^steps\.a: "):
        bench.run(dispatch(request(LIVE, *range(5), plan=plan)))
    job = request(JOB, *range(5), plan=plan, retries=True)
    bench.run(dispatch(job))
    assert outcomes(job) == [0, 4, 8, 12, 16]
    assert bench.counts() == {(version, "ok"): 5 for version in ("p@1", "a@1", "b@1")}
