"""The engine and its slots, when Redis and the worker disagree about what it holds."""

# ruff: noqa: F401, F811

from functools import partial
from unittest.mock import Mock

import pytest
import redis

from batchline.store import keys
from batchline.store.membership import Membership
from batchline.store.queue.consumer import Consumer
from tests.support.processes import wait_until
from tests.workers.lifecycle.test_model_cache import (
    CONSUMER,
    cache,
    installation,
    make_cache,
    make_model,
    pytestmark,
    serve,
    state,
)
from tests.workers.queued import enqueue
from workers.scheduling import slots
from workers.scheduling.engine import Engine
from workers.scheduling.yielding import Yielding


@pytest.fixture
def engine(redis_client, cache, state):
    consumers = partial(Consumer, redis_client, CONSUMER, "default")
    engine = Engine(redis_client, consumers, cache, state, lambda: False)
    assert engine.connect()
    yield engine
    engine.leave()


def drain(engine, client, queue):
    wait_until(lambda: engine.step() or not client.hlen(keys.entries(queue)), "the results", 30)


def test_version_whose_unloading_redis_missed_is_loaded_again(engine, make_model, redis_client):
    model = make_model("model")
    Membership(redis_client, CONSUMER).hold({model.uid: 8})
    enqueue(model.version, {"x": 1})
    drain(engine, redis_client, f"{model.uid}:live")
    assert model.loads == 1


def test_entries_that_fill_a_batch_after_a_reconnection_are_finished(
    engine, cache, make_model, redis_client, monkeypatch
):
    model = make_model("model", max_delay_ms=10_000)
    serve(cache, model)
    enqueue(model.version, *[{"x": 1}] * 4, lane="background")
    engine.step()
    # The batch then runs in slices, and so pauses.
    monkeypatch.setattr(Yielding, "expects_live", True)
    assert engine.connect()
    drain(engine, redis_client, f"{model.uid}:background")


def test_idle_slot_keeps_no_counts_that_a_stop_would_lose(redis_client, state, monkeypatch):
    sent = []

    def add_counts(_, counts):
        # Idle slots of earlier tests send theirs too.
        if own := [version for version in counts if version.startswith("idle@")]:
            sent.append(len(own))

    def count(slot):
        for number in range(100):
            slot.counters.of(f"idle@{number}")["items:ok"] += 1

    monkeypatch.setattr(slots, "add_counts", add_counts)
    slots.SlotThreads(lambda: slots.Slot(redis_client, Mock(), state.runs[0], bool)).run(count)
    wait_until(lambda: sum(sent) == 100)
    assert len(sent) <= 2


def test_stopping_worker_gives_up_delivering_to_a_redis_that_is_away(
    redis_client, state, monkeypatch
):
    monkeypatch.setattr(slots, "LAST_TRY_SECONDS", 0)
    consumer = Mock(consumer=CONSUMER)
    consumer.settle_and_wake.side_effect = [redis.ConnectionError] * 4
    stopping = iter([False, False, True]).__next__
    slot = slots.Slot(redis_client, consumer, state.runs[0], stopping)
    slot.delivering = True
    slot.deliver()
    assert consumer.settle_and_wake.call_count == 3
