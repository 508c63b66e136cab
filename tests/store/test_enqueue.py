import pytest

from batchline.core.errors import Conflict, Overloaded, RateLimited, Unavailable
from batchline.store import keys
from batchline.store.epoch import raise_epoch, read_epoch
from batchline.store.queue.messages import BLOB_BYTES
from batchline.store.queue.producer import StaleEpoch
from tests.store.queues import LANES, request, requests_in, stored, version


def test_admitted_items_are_counted(queues):
    queues.send("a", 3, width=2)
    queues.send("b", 1, width=2)
    assert queues.depth() == (4, 32)


def test_small_requests_of_one_turn_share_an_entry(queues):
    a, b, other = queues.send_together(request("a"), request("b"), request("c", key="other"))
    assert a.entry_ids == b.entry_ids != other.entry_ids


@pytest.mark.parametrize("limit", [{"max_queued_items": 10}, {"max_queued_bytes": 40}])
def test_full_queue_refuses_a_request_whole(queues, limit):
    small = version(**limit)
    queues.send("a", 8, to=small)
    with pytest.raises(Overloaded, match="queue of m@1 is full"):
        queues.send("b", 3, to=small, key="other")
    assert queues.depth() == (8, 32)
    queues.send("c", 2, to=small, key="other")
    assert queues.depth() == (10, 40)


def test_requests_of_a_refused_group_are_admitted_while_they_fit(queues):
    small = version(max_queued_items=10)
    sent = queues.send_together(*(request(id, 4, to=small) for id in "abc"))
    assert [bool(submission.entry_ids) for submission in sent] == [True, True, False]
    assert isinstance(sent[2].done.exception(), Overloaded)


def test_one_key_leaves_a_fifth_of_the_queue_to_others(queues):
    small = version(max_queued_items=10)
    queues.send("a", 7, to=small)
    queues.send("b", 1, to=small)
    with pytest.raises(Overloaded, match="full share"):
        queues.send("c", 1, to=small)
    queues.send("d", 2, to=small, key="other")


def test_key_gets_half_of_a_queue_that_others_use(queues):
    small = version(max_queued_items=10)
    queues.send("a", 1, to=small, key="other")
    queues.send("b", 4, to=small)
    queues.send("c", 1, to=small)
    with pytest.raises(Overloaded, match="full share"):
        queues.send("d", 1, to=small)


def test_request_that_would_miss_its_deadline_is_refused(queues):
    queues.send("a", 10)
    one_item_a_second = 0.001
    queues.client.hset(f"{keys.PREFIX}queue:m:live:state", "drain_rate", one_item_a_second)
    with pytest.raises(Overloaded, match="about 10000 ms long") as refusal:
        queues.send("b", timeout_ms=12_000)
    assert refusal.value.retry_after == 5
    queues.send("c", timeout_ms=60_000)


def test_rate_is_counted_for_each_key(queues):
    a, b, c = queues.send_together(*(request(id, rate=2) for id in "abc"))
    assert a.entry_ids
    assert b.entry_ids
    assert isinstance(c.done.exception(), RateLimited)
    queues.send("d", rate=2, key="other")


def test_refusal_uses_none_of_the_rate(queues):
    small = version(max_queued_items=1)
    queues.send("a", to=small, key="other")
    with pytest.raises(Overloaded):
        queues.send("b", to=small, rate=1)
    assert not queues.keys("rate:*")


def test_nothing_is_admitted_while_redis_is_short_of_memory(queues):
    queues.producer.note_memory(True)
    with pytest.raises(Unavailable, match="memory limit"):
        queues.send("a")
    queues.producer.note_memory(False)
    queues.send("b")
    assert queues.depth() == (1, 4)


def test_refused_request_leaves_no_blob(queues):
    small = version(max_queued_items=1)
    queues.send("a", to=small, width=BLOB_BYTES)
    (blob,) = queues.keys("blob:*")
    with pytest.raises(Overloaded):
        queues.send("b", to=small, width=BLOB_BYTES)
    assert queues.keys("blob:*") == [blob]


def test_request_checked_under_an_old_epoch_is_not_queued(queues):
    old = read_epoch(queues.client)
    queues.send("a", epoch=old)
    raise_epoch(queues.client)
    with pytest.raises(StaleEpoch) as stale:
        queues.send("b", epoch=old)
    queues.send("c", epoch=stale.value.epoch)
    queues.send("d", epoch=None)
    assert requests_in(queues.consumer().claim(LANES, None).entries) == ["a", "c", "d"]


def test_epoch_is_stale_after_redis_loses_its_data(queues):
    old = read_epoch(queues.client)
    queues.client.flushall()
    with pytest.raises(StaleEpoch):
        queues.send("a", epoch=old)


def test_retry_takes_the_id_of_the_first_request(queues):
    queues.send("first", record=stored(idempotency="once", digest="same"))
    assert queues.send("retry", record=stored(idempotency="once", digest="same")).id == "first"
    with pytest.raises(Conflict):
        queues.send("changed", record=stored(idempotency="once", digest="other"))
    assert queues.depth() == (1, 4)
