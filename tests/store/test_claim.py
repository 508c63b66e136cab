from collections import Counter

import pytest

from batchline.store import keys
from batchline.store.membership import move_queues
from batchline.store.queue.consumer import Unregistered
from batchline.store.queue.messages import BLOB_BYTES
from tests.store.queues import LANES, WEB, answered, requests_in, version


def serve(consumer, seconds, turns):
    """Run some turns, each costing its version's `seconds`, and count them by version."""
    served = Counter()
    for _ in range(turns):
        claim = consumer.claim(LANES, None)
        uid = claim.queue.partition(":")[0]
        served[uid] += 1
        consumer.settle(answered(claim, seconds=seconds[uid]))
    return served


def test_whole_entries_are_claimed_in_order_up_to_the_capacity(queues):
    for id in "abcde":
        queues.send(id, 2)
    consumer = queues.consumer(loaded={"m": 5})
    claims = [consumer.claim(LANES, None) for _ in range(4)]
    assert [requests_in(claim.entries) for claim in claims] == [["a", "b"], ["c", "d"], ["e"], []]
    assert [claim.more for claim in claims] == [True, True, False, False]


def test_two_consumers_never_get_the_same_entry(queues):
    for id in "abc":
        queues.send(id)
    first, second = (queues.consumer(name, loaded={"m": 2}) for name in ("c1", "c2"))
    assert requests_in(first.claim(LANES, None).entries) == ["a", "b"]
    assert requests_in(second.claim(LANES, None).entries) == ["c"]


@pytest.mark.parametrize("limit", [{"loaded": {"m": 1}}, {"max_bytes": 1}])
def test_entry_over_the_limit_is_claimed_alone(queues, limit):
    queues.send("a", 3)
    queues.send("b", 3)
    assert requests_in(queues.consumer(**limit).claim(LANES, None).entries) == ["a"]


def test_top_up_takes_only_what_fits(queues):
    queues.send("a", 3)
    consumer = queues.consumer()
    assert consumer.top_up("m:live", 2) == ([], True)
    entries, more = consumer.top_up("m:live", 3)
    assert (requests_in(entries), more) == (["a"], False)


def test_lanes_are_served_in_the_order_asked(queues):
    for lane in reversed(LANES):
        queues.send(lane, lane=lane)
    consumer = queues.consumer()
    assert [consumer.claim(LANES, None).queue for _ in LANES] == [f"m:{lane}" for lane in LANES]


def test_queues_get_equal_compute_time(queues):
    for uid in ("fast", "slow"):
        queues.send(uid, 20, to=version(uid, max_items=1))
    consumer = queues.consumer(loaded={"fast": 1, "slow": 1})
    assert serve(consumer, {"fast": 1, "slow": 4}, 15) == {"fast": 12, "slow": 3}


def test_queue_saves_up_no_time_while_it_is_empty(queues):
    consumer = queues.consumer(loaded={"old": 1, "new": 1})
    queues.send("a", 30, to=version("old", max_items=1))
    serve(consumer, {"old": 1}, 10)
    queues.send("b", 30, to=version("new", max_items=1))
    assert serve(consumer, {"old": 1, "new": 1}, 9) == {"new": 5, "old": 4}


def test_version_that_is_not_loaded_is_reported_and_left(queues):
    queues.send("a", to=version("cold"))
    queues.send("b")
    claim = queues.consumer().claim(LANES, None)
    assert (requests_in(claim.entries), claim.cold) == (["b"], ["cold"])
    assert requests_in(queues.consumer("c2", loaded={"cold": 1}).claim(LANES, None).entries) == [
        "a"
    ]


def test_full_version_is_passed_over(queues):
    queues.send("a")
    consumer = queues.consumer()
    assert not consumer.claim(LANES, None, full=["m"]).entries
    assert consumer.claim(LANES, None).entries


def test_new_work_wakes_the_idle_consumer_that_has_the_version(queues):
    for name in ("c1", "c2", "c3", "c4"):
        queues.consumer(name, loaded={"m": 1} if name == "c3" else {}).claim(LANES, None)
    assert not queues.keys("wake:*")
    queues.send("a")
    assert queues.keys("wake:*") == [keys.wake("c3").encode()]


def test_unknown_consumer_must_register(queues):
    consumer = queues.consumer()
    queues.client.flushall()
    queues.send("a")
    with pytest.raises(Unregistered):
        consumer.claim(LANES, None)


def test_large_tensor_arrives_and_its_blob_goes_with_the_entry(queues):
    queues.send("a", width=BLOB_BYTES)
    consumer = queues.consumer()
    claim = consumer.claim(LANES, None)
    assert claim.entries[0].work[0].block.tensors["x"].sum() == BLOB_BYTES
    assert queues.keys("blob:*")
    consumer.settle(answered(claim))
    assert not queues.keys("blob:*")


@pytest.mark.parametrize("alive", [True, False])
def test_work_of_a_dead_web_process_is_marked_abandoned(queues, alive):
    queues.send("a")
    if not alive:
        queues.client.delete(f"{keys.PREFIX}web:{WEB}")
    (entry,) = queues.consumer().claim(LANES, None).entries
    assert entry.work[0].abandoned is not alive


def test_waiting_items_follow_their_version_to_another_pool(queues):
    queues.send("a")
    queues.send("b", lane="background")
    old, new = queues.consumer("c1"), queues.consumer("c2", pool="gpu")
    assert not new.claim(LANES, None).entries
    move_queues(queues.client, "m", "gpu")
    assert queues.client.exists(keys.wake("c2"))
    assert not old.claim(LANES, None).entries
    assert [requests_in(new.claim(LANES, None).entries) for _ in range(2)] == [["a"], ["b"]]


def test_repool_creates_no_queue(queues):
    move_queues(queues.client, "m", "gpu")
    assert queues.keys("queue*") == queues.keys("pool:*") == []
