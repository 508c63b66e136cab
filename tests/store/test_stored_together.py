"""Stored requests that share their calls to Redis fare as each would alone."""

import asyncio
import time

import pytest

from batchline.core.data.items import Items
from batchline.core.errors import Conflict, InvalidInput, NotFound, Overloaded, RateLimited
from batchline.store import keys
from batchline.store.connection import connect_async
from batchline.store.queue.pipeline_consumer import PipelineConsumer
from batchline.store.queue.replies import ReplyListener
from batchline.store.results.stored_requests import Look, StoredRequests
from batchline.store.scripts import REQUEST
from batchline.store.shared_calls import SharedCalls, gather_callers
from batchline.store.telemetry.counters import read_counts
from tests.store.queues import LANES, WEB, answered, request, requests_in, stored, version


def kept(id, items=1, record=None, **fields):
    return request(id, items, record=record or stored(items), lane="background", **fields)


def script_calls(client):
    return client.info("commandstats")["cmdstat_evalsha"]["calls"]


def errors(submissions):
    return [type(each.done.exception()) for each in submissions]


def test_each_keeps_its_own_items_deadline_and_errors(queues):
    small = version(max_items=2)
    flawed = kept("b", 3, stored(4), to=small, timeout_ms=900_000)
    flawed["items"] = Items(4, flawed["items"].blocks, {3: InvalidInput("no")})
    job = request("job", to=small, lane="background")
    queues.send_together(kept("a", to=small), job, flawed, kept("c", 2, to=small))
    a, b, _ = REQUEST.run(queues.client, [Look(id, "k") for id in "abc"])
    assert (a[0], b[0]) == (1, 3)
    assert a[1] <= 60_000 < b[1]
    assert queues.client.pttl(keys.request("a")) <= 120_000 < queues.client.pttl(keys.request("b"))
    assert queues.results("b") == [None, None, None, "invalid_input"]

    REQUEST.run(queues.client, [Look("b", "k", cancel=True)])
    consumer = queues.consumer()
    claim = consumer.claim(LANES, None)
    assert sorted(requests_in(claim.entries)) == ["a", "c", "job"]
    consumer.settle(answered(claim, 7))
    assert [queues.results(id) for id in "ac"] == [[7], [7, 7]]
    assert queues.results("b") == ["cancelled"] * 3 + ["invalid_input"]
    assert read_counts(queues.client)["m@1"] == {"items:ok": 3, "items:cancelled": 3}


def test_small_ones_share_an_entry_which_each_can_leave(queues):
    logged = stored(logged=True)
    requests = kept("a"), kept("b", record=logged), kept("c", record=logged), kept("d")
    *alike, brief = queues.send_together(*requests, kept("e", timeout_ms=30_000))
    assert all(each.entry_ids == alike[0].entry_ids != brief.entry_ids for each in alike)
    REQUEST.run(queues.client, [Look(id, "k", cancel=True) for id in "bbe"])
    log = []
    consumer = queues.consumer(log=lambda _, work: log.append(work.request))
    claim = consumer.claim(LANES, None)
    assert [work.abandoned for work in claim.entries[0].work] == [False, True, False, False]
    assert log == ["c"]
    (pending,) = PipelineConsumer(queues.client, "any").read(claim.entries)
    assert [each.work.request for each in pending] == ["a", "c", "d"]
    consumer.settle(answered(claim, 7))
    assert [queues.results(id) for id in "abcd"] == [[7], ["cancelled"], [7], [7]]
    assert queues.depth() == (0, 0)


def test_a_shared_entry_goes_with_its_last_request_or_its_deadline(queues):
    queues.send_together(kept("a"), kept("b"))
    REQUEST.run(queues.client, [Look(id, "k", cancel=True) for id in "ab"])
    assert queues.depth() == (0, 0)
    c, d = queues.send_together(kept("c", timeout_ms=1), kept("d", timeout_ms=1))
    assert c.entry_ids == d.entry_ids
    queues.run_until(lambda: not queues.sweep() and queues.depth() == (0, 0))
    assert [queues.results(id) for id in "cd"] == [["deadline_exceeded"]] * 2


def test_one_sweep_closes_only_so_many_requests(queues):
    queues.send_together(*(kept(f"r{n}", timeout_ms=1) for n in range(2400)))
    queues.run_until(lambda: not queues.sweep() and queues.depth()[0] < 2400)
    assert queues.depth()[0] >= 2400 - 2016
    queues.run_until(lambda: not queues.sweep() and queues.depth() == (0, 0))
    assert read_counts(queues.client)["m@1"] == {"items:deadline_exceeded": 2400}


def test_retries_that_arrive_together_are_one_request(queues):
    def keyed(id, name, digest="same"):
        return kept(id, record=stored(idempotency=name, digest=digest))

    queues.send_together(keyed("old", "x"))
    twins = queues.send_together(keyed("a", "y"), keyed("b", "y"), keyed("c", "y", "other"))
    late = queues.send_together(keyed("d", "z"), keyed("e", "x"))
    assert [each.id for each in (*twins[:2], *late)] == ["a", "a", "d", "old"]
    assert isinstance(twins[2].done.exception(), Conflict)
    assert requests_in(queues.consumer().claim(LANES, None).entries) == ["old", "a", "d"]


def test_together_they_get_no_more_than_the_share_and_the_rate(queues):
    small = version("small", max_queued_items=10)
    sent = queues.send_together(*(kept(f"a{n}", to=small) for n in range(10)))
    assert errors(sent) == [type(None)] * 8 + [Overloaded] * 2
    sent = queues.send_together(*(kept(f"b{n}", rate=2) for n in range(3)))
    assert errors(sent) == [type(None)] * 2 + [RateLimited]
    assert len(queues.keys("request:*")) == 10


def test_one_settlement_ends_thousands_and_tells_each_watcher(queues):
    ids = [f"r{n}" for n in range(2100)]
    queues.send_together(*(kept(id) for id in ids))
    REQUEST.run(
        queues.client, [*(Look(id, "k", WEB) for id in ids), *[Look("r0", "k", "web2")] * 2]
    )
    consumer = queues.consumer(loaded={"m": len(ids)})
    consumer.settle(answered(consumer.claim(LANES, None)))
    assert queues.client.lrange(keys.replies(WEB), 0, -1) == [f"!{id}".encode() for id in ids]
    assert queues.client.lrange(keys.replies("web2"), 0, -1) == [b"!r0"]
    assert queues.depth() == (0, 0)


def test_polls_share_one_call_and_each_sees_only_its_own(queues, redis_url):
    queues.send_together(kept("a"), kept("large", 5000, to=version(max_items=5000)))
    queues.send_together(kept("theirs", key="other"))
    consumer = queues.consumer(loaded={"m": 5001})
    consumer.settle(answered(consumer.claim(LANES, None), 7))
    queues.send_together(kept("open", 2))
    queues.client.script_load(REQUEST.source)

    async def poll():
        async with connect_async(redis_url) as client:
            requests = StoredRequests(client, ReplyListener(client))
            ids = "a", "large", "open", "theirs", "none", "é"
            polls = [requests.wait(id, "k") for id in ids]
            return await asyncio.gather(*polls, return_exceptions=True)

    before = script_calls(queues.client)
    a, large, waiting, *refused = asyncio.run(poll())
    assert script_calls(queues.client) == before + 1
    assert [row["y"] for row in a[1].rows() + large[1].rows()] == [7] * 5001
    assert waiting[1].rows() == [None, None]
    assert [type(each) for each in refused] == [NotFound] * 3


def test_a_caller_shares_only_a_call_that_begins_after_it_asks():
    async def run():
        made, go = [], asyncio.Event()

        async def call(questions):
            made.append(questions)
            await go.wait()
            return [10 // each for each in questions]

        shared = SharedCalls(call, most=3)
        first = asyncio.ensure_future(shared.ask(1))
        while not made:
            await asyncio.sleep(0)
        gone, *later = (asyncio.ensure_future(shared.ask(n)) for n in (2, 5, 10, 0, 1))
        await asyncio.sleep(0)
        gone.cancel()
        go.set()
        assert await asyncio.gather(first, *later[:2]) == [10, 2, 1]
        for failed in later[2:]:
            with pytest.raises(ZeroDivisionError):
                await failed
        assert await shared.ask(2) == 5
        assert made == [[1], [2, 5, 10], [0, 1], [2]]

    asyncio.run(run())


@pytest.mark.parametrize(("last", "waits"), [(1, False), (2, True), (500, True)])
def test_only_callers_with_company_wait_for_a_busy_loop_and_not_for_ever(last, waits):
    async def run():
        waiting = []

        async def arrive():
            while True:
                waiting.append(time.sleep(0.001))
                await asyncio.sleep(0)

        arriving = asyncio.create_task(arrive())
        await gather_callers(waiting, last)
        arriving.cancel()
        return len(waiting)

    assert asyncio.run(run()) in (range(1, 60) if waits else [0])
