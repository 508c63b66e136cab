"""The gate's rules for workers that are full, silent or dying. tests/e2e has it with real ones."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from batchline.core.errors import ModelError, Unavailable
from registry.models import AliasMove
from registry.releases import aliases
from workers.lifecycle.gate import Gate


class ModelCache:
    """Stands in for a worker's model cache, and records what it is asked to load."""

    def __init__(self, room=True, error=None):
        self.room, self.error, self.loaded = room, error, []

    def has_capacity(self, version):
        return self.room

    def load(self, uid):
        self.loaded.append(uid)
        done = Future()
        done.set_exception(self.error) if self.error else done.set_result(None)
        return done


@pytest.fixture
def move(ready, monkeypatch):
    """In a pool of the workers a and b."""
    workers = [SimpleNamespace(id=name, pool="default", takes_work=True) for name in "ab"]
    monkeypatch.setattr("workers.lifecycle.gate.workers_of", lambda _: workers)
    monkeypatch.setattr("workers.lifecycle.gate._SILENT_SECONDS", 0)
    ready(), ready()
    return aliases.request_move("m", "live", 2)


def lead(move, model_cache=None):
    Gate("a", "default", model_cache or ModelCache()).lead(AliasMove.objects.get(pk=move.pk))
    move.refresh_from_db()
    return move.status, dict(move.warmings.values_list("worker", "status"))


def test_a_full_worker_evicts_nothing_and_holds_nothing_up(move):
    Gate("b", "default", full := ModelCache(room=False)).follow(move)
    assert (lead(move), full.loaded) == (("done", {"a": "warm", "b": "no_room"}), [])


def test_a_silent_worker_is_skipped(move):
    assert lead(move) == ("done", {"a": "warm", "b": "skipped"})


def test_a_failure_on_another_worker_fails_the_gate_and_names_it(move):
    Gate("b", "default", ModelCache(error=ModelError("no such device"))).follow(move)
    assert (lead(move)[0], move.error) == ("failed", "on the worker b: no such device")


def test_an_outage_is_tried_again_but_not_for_ever(move):
    model_cache = ModelCache(error=Unavailable("the store is away"))
    for _ in range(4):
        with pytest.raises(Unavailable):
            lead(move, model_cache)
    assert (lead(move, model_cache)[0], move.error) == ("failed", "the store is away")


def test_a_gate_that_keeps_killing_its_worker_fails(move):
    AliasMove.objects.update(attempts=5)
    assert lead(move, model_cache := ModelCache())[0] == "failed"
    assert (model_cache.loaded, "a worker stopped" in move.error) == ([], True)
