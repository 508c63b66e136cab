from batchline.core.errors import InvalidOutput
from batchline.store import keys
from batchline.store.queue import messages
from batchline.store.queue.settlements import Settlement
from batchline.store.results.callbacks import forget, take_ended
from batchline.store.results.stored_requests import Look
from batchline.store.scripts import REQUEST
from batchline.store.telemetry.counters import read_counts
from batchline.store.telemetry.failure_log import read_failures
from tests.store.queues import LANES, WEB, answered, request, requests_in, stored, version


def test_settle_replies_and_frees_the_queue(queues):
    queues.send("a", 2)
    consumer = queues.consumer()
    claim = consumer.claim(LANES, None)
    assert queues.depth() == (2, 8)
    consumer.settle(answered(claim, 7))
    (outcome,) = queues.replies()
    assert (outcome.request, outcome.indexes) == ("a", [0, 1])
    assert messages.unpack(outcome.tensors)["y"].tolist() == [7, 7]
    assert queues.client.pttl(keys.replies(WEB)) > 0
    assert queues.depth() == (0, 0)


def test_settling_twice_frees_capacity_once(queues):
    queues.send("a", 2)
    consumer = queues.consumer()
    settlement = answered(consumer.claim(LANES, None))
    queues.send("b", 3)
    consumer.settle(settlement)
    consumer.settle(settlement)
    assert queues.depth() == (3, 12)


def test_one_settlement_finishes_thousands_of_entries(queues):
    queues.send("a", 9000, to=version(max_items=1))
    consumer = queues.consumer(loaded={"m": 9000})
    claim = consumer.claim(LANES, None)
    consumer.settle(Settlement(claim.queue, [entry.id for entry in claim.entries]))
    assert queues.depth() == (0, 0)


def test_returned_entries_go_to_the_front_in_order(queues):
    for id in "abc":
        queues.send(id)
    consumer = queues.consumer(loaded={"m": 2})
    settlement = Settlement("m:live")
    settlement.returned = [entry.id for entry in consumer.claim(LANES, None).entries]
    consumer.settle(settlement)
    assert requests_in(queues.consumer("c2").claim(LANES, None).entries) == ["a", "b", "c"]


def test_first_result_of_a_stored_item_wins(queues):
    queues.send("a", 2, to=version(max_items=1), record=stored(2))
    slow = queues.consumer("slow", loaded={"m": 1})
    late = slow.claim(LANES, None)
    queues.end_lease("slow")
    queues.sweep()
    second = queues.consumer("second")
    second.settle(answered(second.claim(LANES, None), 1))
    slow.settle(answered(late, 2))
    assert queues.results("a") == [1, None]
    second.settle(answered(second.claim(LANES, None), 3))
    assert queues.results("a") == [1, 3]
    assert read_counts(queues.client) == {"m@1": {"items:ok": 2}}


def test_cancelled_request_keeps_its_results_and_takes_no_more(queues):
    queues.send("a", 3, to=version(max_items=1), record=stored(3))
    consumer = queues.consumer(loaded={"m": 1})
    running = consumer.claim(LANES, answered(consumer.claim(LANES, None), 5))
    assert REQUEST.run(queues.client, [Look("a", "other", cancel=True)]) == [None]
    assert queues.results("a") == [5, None, None]
    REQUEST.run(queues.client, [Look("a", "k", cancel=True)])
    assert queues.depth() == (0, 0)
    consumer.settle(answered(running))
    assert queues.results("a") == [5, "cancelled", "cancelled"]


def test_last_result_tells_the_watcher_and_makes_the_callback_due(queues):
    queues.send("a", record=stored(callback_url="https://example.com/done"))
    REQUEST.run(queues.client, [Look("a", "k", WEB)])
    assert take_ended(queues.client) == []
    consumer = queues.consumer()
    (entry,) = consumer.claim(LANES, None).entries
    settlement = Settlement("m:live", [entry.id])
    settlement.fail(entry.work[0], [0], InvalidOutput("not finite"))
    consumer.settle(settlement)

    assert queues.client.lrange(keys.replies(WEB), 0, -1) == [b"!a"]
    (ended,) = take_ended(queues.client)
    assert (ended.id, ended.errors) == ("a", {"invalid_output": 1})
    (failure,) = read_failures(queues.client, lambda *_: True, 10)
    assert (failure.request, failure.message) == ("a", "not finite")
    forget(queues.client, ["a"])
    assert not queues.keys("callback*")


def test_abandoned_request_leaves_the_queue(queues):
    queues.abandon(queues.send("a", 2))
    assert queues.depth() == (0, 0)
    assert not queues.consumer().claim(LANES, None).entries


def test_shared_entry_stays_until_its_last_caller_has_gone(queues):
    a, b = queues.send_together(request("a"), request("b"))
    queues.abandon(a)
    consumer = queues.consumer()
    (entry,) = consumer.claim(LANES, None).entries
    assert requests_in([entry]) == ["a", "b"]
    assert [work.abandoned for work in entry.work] == [True, False]
    queues.abandon(b)
    assert queues.depth() == (0, 0)
    consumer.notice_abandoned("m:live", [entry])
    assert [work.abandoned for work in entry.work] == [True, True]


def test_some_of_the_requests_that_were_coalesced_can_be_abandoned(queues):
    submission = queues.send("a", 4, ids=["w", "x", "y", "z"])
    queues.abandon(submission, only=["x"])
    queues.abandon(submission, only=["x", "y"])
    (entry,) = queues.consumer().claim(LANES, None).entries
    marked = [(work.block.indexes, work.abandoned) for work in entry.work]
    assert marked == [([0], False), ([1, 2], True), ([3], False)]
    queues.abandon(submission)
    assert queues.depth() == (0, 0)
