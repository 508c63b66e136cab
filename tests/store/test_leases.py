import time

import pytest

from batchline.store import keys
from batchline.store.membership import Membership, WorkerReport, list_workers
from batchline.store.queue.consumer import Unregistered
from batchline.store.queue.settlements import Settlement
from batchline.store.scripts import SWEEP
from tests.store.queues import LANES, answered, requests_in, stored, version

REPORT = WorkerReport("w", "host", 1, "default", "cpu", 0, True)


def test_entries_of_a_dead_consumer_come_back_first_and_one_at_a_time(queues):
    queues.send("a")
    queues.send("b")
    dead = queues.consumer("dead")
    dead.claim(LANES, None)
    queues.send("c")
    queues.send("d")
    queues.end_lease("dead")
    assert queues.sweep() == [b"dead"]

    assert not queues.keys("*dead*")
    with pytest.raises(Unregistered):
        dead.claim(LANES, None)
    consumer = queues.consumer()
    claims = [consumer.claim(LANES, None).entries for _ in range(3)]
    assert list(map(requests_in, claims)) == [["a"], ["b"], ["c", "d"]]
    assert [entries[0].state.suspect for entries in claims] == [True, True, False]


def test_renewed_lease_keeps_the_entries(queues):
    queues.send("a")
    queues.consumer().claim(LANES, None)
    queues.end_lease("c1")
    Membership(queues.client, "c1").renew(REPORT)
    assert queues.sweep() == []
    assert not queues.consumer("c2").claim(LANES, None).entries


def test_only_workers_with_a_lease_are_listed(queues):
    queues.consumer()
    Membership(queues.client, "c1").renew(REPORT)
    assert [(report.id, report.loaded) for report in list_workers(queues.client)] == [("w", ["m"])]
    queues.end_lease("c1")
    assert list_workers(queues.client) == []


@pytest.mark.parametrize("action", ["leave", "register"])
def test_entries_that_are_handed_back_are_no_suspects(queues, action):
    queues.send("a")
    queues.send("b")
    queues.consumer().claim(LANES, None)
    membership = Membership(queues.client, "c1")
    membership.leave(died=False) if action == "leave" else membership.register("default", {})
    assert requests_in(queues.consumer("c2").claim(LANES, None).entries) == ["a", "b"]


def test_deaths_are_counted_against_the_item_that_was_running(queues):
    (id,) = queues.send("a", 2).entry_ids
    seen = []
    for position, running in [(0, True), (0, True), (0, False), (1, True), (1, False)]:
        consumer = queues.consumer()
        (entry,) = consumer.claim(LANES, None).entries
        seen.append((entry.state.position, entry.state.deaths))
        progress = Settlement("m:live")
        progress.record_progress(id, position, running)
        assert consumer.settle(progress)
        Membership(queues.client, "c1").leave(died=True)
        assert not consumer.settle(progress)
    assert seen == [(0, 0), (0, 1), (0, 2), (0, 2), (1, 1)]


def test_sweep_recovers_nothing_when_told_not_to_or_within_its_interval(queues):
    queues.consumer()
    queues.end_lease("c1")
    assert queues.sweep(recover=False) == []
    assert SWEEP.run(queues.client, {"interval": 1, "idle": 1, "recover": True}) == []
    assert queues.sweep() == [b"c1"]


def test_sweep_drops_overdue_entries_and_closes_their_requests(queues):
    queues.send("waiting", timeout_ms=1)
    queues.send("stored", 2, timeout_ms=1, record=stored(2))
    queues.send("patient")
    time.sleep(0.01)
    queues.sweep()
    assert queues.results("stored") == ["deadline_exceeded"] * 2
    assert queues.depth() == (1, 4)
    assert requests_in(queues.consumer().claim(LANES, None).entries) == ["patient"]


def test_sweep_deletes_only_queues_that_are_empty_and_idle(queues):
    queues.send("a")
    queues.send("b", to=version("busy"))
    consumer = queues.consumer()
    consumer.settle(answered(consumer.claim(LANES, None)))
    queues.sweep()
    assert queues.keys("queue:m:*")
    queues.sweep(idle=-1)
    assert not queues.keys("queue:m:*")
    assert queues.client.smembers(f"{keys.PREFIX}queues") == {b"busy:live"}
    queues.send("c")
    assert requests_in(consumer.claim(LANES, None).entries) == ["c"]
