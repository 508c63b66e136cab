"""The model cache, with a real Redis, a real registry and tiny models, and no Celery worker."""

import os
import signal
import time
from collections import Counter

import psutil
import pytest
from msgspec.structs import replace

from batchline.core.config.version_config import parse_config
from batchline.core.data.batchifiers import item_signature
from batchline.core.errors import ModelError
from batchline.core.system.machine import memory_limits
from batchline.core.versions import InspectionResult
from batchline.store import keys, membership
from batchline.store.membership import Membership, WorkerReport, isolate
from batchline.store.queue.consumer import Consumer
from batchline.store.telemetry.counters import add_counts
from registry.models import Alias, Installation, ModelVersion
from registry.versions import publish
from tests.support import models
from tests.support.executors import run
from tests.support.processes import wait_until
from tests.workers.queued import enqueue
from workers.lifecycle import model_cache, preloading
from workers.lifecycle.model_cache import ModelCache
from workers.memory import budget
from workers.memory.eviction import Memory
from workers.memory.host import memory_id
from workers.supervision.shared_state import SharedState

# The cache's threads read the registry through connections of their own.
pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("installation")]

MB = 2**20
# What a model is said to need: more than its process holds, so that this is its charge.
SHARE = 100 * MB
CONSUMER = "worker.1"
WAIT = 90
LOAD = """
folder = {folder!r}
with open(folder + "/loads", "a") as file:
    file.write("x")
while os.path.exists(folder + "/slow"):
    time.sleep(0.01)
if os.path.exists(folder + "/broken"):
    raise RuntimeError("no weights today")
"""


class Model:
    """A ready version that doubles x. It counts its loads, and files make them wait or fail."""

    def __init__(self, folder, memory_bytes, **batching):
        self.slow, self.broken, self._loads = folder / "slow", folder / "broken", folder / "loads"
        code = LOAD.format(folder=str(folder))
        source = models.python_model(folder / "source", 'return {"y": 2 * x}', code)
        config = parse_config(models.config(batching={"max_items": 8} | batching))
        self.row = publish.create_version(folder.name, source, config, trust_code=True)
        inspection = InspectionResult(
            item_signature(config), memory_bytes=memory_bytes - 1, overhead_bytes=1
        )
        publish.mark_ready(self.row, self.row.config, inspection)
        self.version = ModelVersion.objects.get(pk=self.row.pk).snapshot()
        self.uid = self.version.uid

    @property
    def loads(self):
        return len(self._loads.read_text()) if self._loads.exists() else 0


@pytest.fixture(scope="module")
def installation(django_db_setup, django_db_blocker):
    """These tests empty the database. Later ones need the row that a migration made."""
    with django_db_blocker.unblock():
        uid = Installation.own_uid()
    yield
    with django_db_blocker.unblock():
        Installation.objects.update_or_create(pk=1, defaults={"uid": uid})


@pytest.fixture
def make_model(settings, tmp_path):
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": str(tmp_path / "store")}}
    settings.STORAGES = settings.STORAGES | {"default": default}
    return lambda name, memory_bytes=SHARE, **more: Model(tmp_path / name, memory_bytes, **more)


@pytest.fixture
def model(make_model):
    return make_model("model")


@pytest.fixture
def state():
    return SharedState()


@pytest.fixture
def make_cache(redis_client, settings, state):
    made = []

    def make(memory_bytes=10 * SHARE, versions=10):
        settings.BATCHLINE_WORKER_MEMORY_BYTES = memory_bytes
        settings.BATCHLINE_WORKER_MAX_VERSIONS = versions
        cache = ModelCache(
            redis_client, Membership(redis_client, CONSUMER), "default", "cpu", state
        )
        cache.register()
        made.append(cache)
        return cache

    yield make
    for cache in made:
        cache.drop(cache.versions())


@pytest.fixture
def cache(make_cache):
    return make_cache()


@pytest.fixture
def announced(redis_client):
    """Returns what Redis believes the worker holds: the items to claim at once, by uid."""
    key = f"{keys.PREFIX}consumer:{CONSUMER}:loaded"
    return lambda: {uid.decode(): int(n) for uid, n in redis_client.hgetall(key).items()}


def serve(cache, *served):
    """Load each model in order, and give it a turn."""
    for model in served:
        cache.load(model.uid).result(WAIT)
        assert cache.use(model.uid)


def fail_to_load(cache, model, times):
    model.broken.touch()
    for _ in range(times):
        with pytest.raises(ModelError, match="no weights today"):
            cache.load(model.uid).result(WAIT)


def test_version_is_loaded_when_its_items_wait_and_only_then_claimed(cache, model, redis_client):
    consumer = Consumer(redis_client, CONSUMER, "default")
    enqueue(model.version, {"x": 1})
    claim = consumer.claim(["live"], None)
    assert (claim.entries, claim.cold, cache.use(model.uid)) == ([], [model.uid], None)

    cache.want(claim.cold)
    wait_until(lambda: consumer.claim(["live"], None).entries, "the entry")
    assert run(cache.use(model.uid).acquire(), {"x": 21}) == [{"y": 42}]


def test_version_that_is_asked_for_many_times_is_loaded_once(cache, model):
    model.slow.touch()
    first, second = cache.load(model.uid), cache.load(model.uid)
    cache.want([model.uid])
    model.slow.unlink()
    assert first is second
    first.result(WAIT)
    assert cache.load(model.uid).done()
    assert model.loads == 1


def test_slow_load_holds_up_no_other(cache, make_model):
    slow, quick = make_model("slow"), make_model("quick")
    slow.slow.touch()
    loading = cache.load(slow.uid)
    serve(cache, quick)
    assert cache.use(slow.uid) is None
    slow.slow.unlink()
    loading.result(WAIT)
    assert cache.versions().keys() == {slow.uid, quick.uid}


def test_many_slow_loads_hold_up_no_other(cache, make_model):
    slow = [make_model(f"slow{number}") for number in range(5)]
    for model in slow:
        model.slow.touch()
    loading = [cache.load(model.uid) for model in slow]
    serve(cache, make_model("quick"))
    assert not any(future.done() for future in loading)
    for model, future in zip(slow, loading, strict=True):
        model.slow.unlink()
        future.result(WAIT)


def test_load_that_hangs_is_stopped(cache, make_model):
    model = make_model("hung", load_timeout_ms=1000)
    model.slow.touch()
    with pytest.raises(ModelError, match=r"raise batching.load_timeout_ms"):
        cache.load(model.uid).result(WAIT)


@pytest.mark.parametrize("isolated", [False, True])
def test_graph_is_loaded_here_under_a_deadline_unless_it_may_have_killed_a_worker(
    cache, make_model, tmp_path, redis_client, state, monkeypatch, isolated
):
    source = models.scale_onnx(tmp_path / "graph")
    row = publish.create_version("graph", source.parent, parse_config(models.config()))
    publish.mark_ready(row, row.config, InspectionResult(item_signature(row.config)))
    watched, start = [], model_cache.start_instance

    def start_watched(*arguments):
        watched.extend(deadline.uid.decode() for deadline in state.loads if deadline.at)
        return start(*arguments)

    monkeypatch.setattr(model_cache, "start_instance", start_watched)
    if isolated:
        isolate(redis_client, row.uid)
    cache.load(row.uid).result(WAIT)
    instance = cache.use(row.uid).acquire()
    assert (bool(instance.pid), watched) == ((True, []) if isolated else (False, [row.uid]))
    assert not any(deadline.at for deadline in state.loads)
    assert run(instance, {"x": 2}) == [{"y": 4}]
    cache.release(cache.use(row.uid), instance)


@pytest.mark.parametrize("limit", [{"memory_bytes": 2 * SHARE}, {"versions": 2}])
def test_least_recently_used_version_is_evicted(make_cache, make_model, announced, limit):
    cache = make_cache(**limit)
    a, b, c = map(make_model, "abc")
    serve(cache, a)
    assert cache.has_capacity(b.version)
    serve(cache, b, a)
    assert cache.has_capacity(a.version)
    assert not cache.has_capacity(c.version)

    serve(cache, c)
    assert cache.versions().keys() == announced().keys() == {a.uid, c.uid}
    serve(cache, b)
    assert (a.loads, b.loads, c.loads) == (1, 2, 1)


def test_version_larger_than_the_budget_is_loaded_alone(make_cache, make_model):
    cache = make_cache(memory_bytes=2 * SHARE)
    large = make_model("large", 3 * SHARE)
    serve(cache, make_model("a"), make_model("b"), large)
    assert cache.versions().keys() == {large.uid}


def test_workers_of_one_machine_split_the_default_budget(
    make_cache, make_model, redis_client, monkeypatch
):
    monkeypatch.setattr(budget, "usable_memory", lambda: 8 * SHARE)
    cache = make_cache(memory_bytes=None)
    a, b, c = map(make_model, "abc")

    def join(name, **shares):
        other = Membership(redis_client, f"{name}.1")
        other.register("other", {})
        other.renew(WorkerReport(name, "host", 1, "other", "cpu", 0, True, **shares))

    monkeypatch.setattr(membership, "LEASE_MS", 600_000)
    join("worker", memory_id=memory_id(memory_limits()))
    join("neighbour", memory_id=memory_id(memory_limits()))
    join("elsewhere", memory_id="another machine")
    serve(cache, a, b, c)
    assert cache.versions().keys() == {b.uid, c.uid}


def test_stored_version_whose_process_was_never_measured_is_charged_what_it_holds(
    make_cache, make_model
):
    stored, fits, too_large = make_model("a"), make_model("b", 50 * MB), make_model("c", 95 * MB)
    inspection = replace(stored.version.inspection, memory_bytes=1, overhead_bytes=0)
    cache = make_cache(memory_bytes=SHARE)
    source = replace(stored.version, inspection=inspection), stored.row.artifact
    cache.load(stored.uid, source).result(WAIT)
    assert (cache.has_capacity(fits.version), cache.has_capacity(too_large.version)) == (
        True,
        False,
    )


def test_load_waits_for_the_memory_of_an_evicted_version_that_still_runs(make_cache, make_model):
    cache = make_cache(memory_bytes=SHARE)
    running, wanted = map(make_model, "ab")
    serve(cache, running)
    loaded = cache.use(running.uid)
    instance = loaded.acquire()
    loading = cache.load(wanted.uid)
    wait_until(lambda: not cache.versions(), "the eviction")
    with pytest.raises(TimeoutError):
        loading.result(1)
    assert wanted.loads == 0
    cache.release(loaded, instance)
    loading.result(WAIT)


def test_idle_versions_go_when_other_programs_fill_the_machine(cache, make_model, monkeypatch):
    idle, running = map(make_model, "ab")
    serve(cache, running, idle)
    loaded = cache.use(running.uid)
    instance = loaded.acquire()
    monkeypatch.setattr(model_cache, "_IDLE_SECONDS", 0)
    cache.tidy()
    assert len(cache.versions()) == 2
    monkeypatch.setattr(budget.host, "free_bytes", lambda _: 0)
    cache.tidy()
    assert cache.versions().keys() == {running.uid}
    cache.release(loaded, instance)


def test_version_is_not_evicted_before_its_first_turn(make_cache, make_model, monkeypatch):
    monkeypatch.setattr(model_cache, "_FIRST_TURN_SECONDS", 600)
    cache = make_cache(versions=2)
    new, used, third = map(make_model, "abc")
    cache.load(new.uid).result(WAIT)
    serve(cache, used, third)
    assert cache.versions().keys() == {new.uid, third.uid}


def test_version_that_never_gets_a_turn_is_evicted_in_the_end(make_cache, make_model, monkeypatch):
    monkeypatch.setattr(model_cache, "_FIRST_TURN_SECONDS", 0.1)
    cache = make_cache(versions=1)
    idle, wanted = map(make_model, "ab")
    cache.load(idle.uid).result(WAIT)
    serve(cache, wanted)
    assert cache.versions().keys() == {wanted.uid}


def test_failed_load_is_tried_again_after_a_pause(cache, model, announced):
    started = time.monotonic()
    fail_to_load(cache, model, 1)
    assert (cache.use(model.uid), announced()) == (None, {})

    model.broken.unlink()
    wait_until(lambda: cache.want([model.uid]) or cache.use(model.uid), "the second load")
    assert time.monotonic() - started >= 0.5
    assert (model.loads, announced()) == (2, {model.uid: 8})


def test_items_get_the_error_after_three_failed_loads(cache, model, announced):
    fail_to_load(cache, model, 2)
    assert cache.use(model.uid) is None
    fail_to_load(cache, model, 1)
    error = cache.use(model.uid)
    assert isinstance(error, ModelError)
    assert "no weights today" in str(error)
    assert (cache.versions(), announced().keys()) == ({}, {model.uid})


def test_version_that_gives_errors_is_tried_again_later(cache, model, announced, monkeypatch):
    fail_to_load(cache, model, 3)
    model.broken.unlink()
    monkeypatch.setattr(model_cache, "_REFUSING_SECONDS", 600)
    cache.tidy()
    assert cache.use(model.uid)

    monkeypatch.setattr(model_cache, "_REFUSING_SECONDS", 0)
    cache.tidy()
    assert (cache.use(model.uid), announced()) == (None, {})
    wait_until(lambda: cache.want([model.uid]) or cache.use(model.uid), "the next load")
    assert run(cache.use(model.uid).acquire(), {"x": 1}) == [{"y": 2}]


@pytest.mark.parametrize(("pool", "gives_errors"), [("default", False), ("other", True)])
def test_items_are_left_to_a_worker_of_the_pool_that_could_load(
    cache, model, redis_client, pool, gives_errors
):
    fail_to_load(cache, model, 2)
    other = Membership(redis_client, "other.1")
    other.register(pool, {model.uid: 8})
    other.renew(WorkerReport("other", "host", 1, pool, "cpu", 0, True))
    fail_to_load(cache, model, 1)
    assert bool(cache.use(model.uid)) == gives_errors


def test_pending_version_that_fails_leaves_nothing_behind(cache, model, announced):
    model.broken.touch()
    for _ in range(3):
        assert cache.load(model.uid, (model.version, model.row.artifact)).exception(WAIT)
    assert (cache.use(model.uid), announced()) == (None, {})


def test_deleted_version_is_not_loaded(cache):
    with pytest.raises(ModelError, match="it has been deleted"):
        cache.load("0" * 32).result(WAIT)


def with_concurrency(version, concurrency):
    batching = replace(version.config.batching, concurrency=concurrency)
    return replace(version, config=replace(version.config, batching=batching))


def pids(cache, model):
    return {instance.pid for instance in cache.use(model.uid).instances}


def test_each_batch_at_once_has_a_process_and_an_edit_changes_their_number(cache, make_model):
    model = make_model("model", concurrency=2)
    serve(cache, model)
    assert len(before := pids(cache, model)) == 2

    cache.update(with_concurrency(model.version, 3))
    wait_until(lambda: len(pids(cache, model)) == 3, "a third instance")
    assert (before < pids(cache, model), model.loads) == (True, 3)
    started = pids(cache, model)
    cache.update(with_concurrency(model.version, None))
    assert {pid for pid in started if psutil.pid_exists(pid)} == pids(cache, model) < before


def test_further_instances_evict_nothing(make_cache, make_model):
    cache = make_cache(memory_bytes=3 * SHARE)
    other, model = make_model("other"), make_model("model", concurrency=4)
    serve(cache, other, model)
    assert (len(pids(cache, model)), cache.versions().keys()) == (2, {other.uid, model.uid})


def test_further_instance_that_fails_to_load_does_not_delay_the_next_first(cache, model, caplog):
    serve(cache, model)
    model.broken.touch()
    cache.update(with_concurrency(model.version, 2))
    wait_until(lambda: "could not start another instance" in caplog.text, "the failure")
    model.broken.unlink()
    cache.drop([model.uid])
    cache.want([model.uid])
    wait_until(lambda: cache.use(model.uid), "the load", 45)


def test_evicted_instance_ends_only_after_its_turn(cache, model):
    serve(cache, model)
    loaded = cache.use(model.uid)
    instance = loaded.acquire()
    cache.drop([model.uid])
    assert run(instance, {"x": 2}) == [{"y": 4}]
    cache.release(loaded, instance)
    assert not psutil.pid_exists(instance.pid)


def test_instance_that_dies_while_idle_is_replaced(cache, make_model):
    model = make_model("model", concurrency=2)
    serve(cache, model)
    dead, kept = pids(cache, model)
    os.kill(dead, signal.SIGKILL)
    wait_until(lambda: cache.tidy() or len(pids(cache, model) - {dead}) == 2, "a new instance")
    assert kept in pids(cache, model)


def test_edit_of_batching_takes_effect_with_no_new_load(cache, model, announced):
    serve(cache, model)
    config = model.version.config
    edited = replace(config, batching=replace(config.batching, max_items=3, max_delay_ms=20))
    cache.update(replace(model.version, config=edited))
    loaded = cache.use(model.uid)
    assert (loaded.claim_items, loaded.max_delay_seconds) == (3, 0.02)
    assert (announced(), model.loads) == ({model.uid: 3}, 1)
    assert run(loaded.acquire(), {"x": 2}) == [{"y": 4}]


def test_dropped_version_is_no_longer_claimed_nor_brought_back_by_an_edit(cache, model, announced):
    serve(cache, model)
    cache.drop([model.uid, "unknown"])
    cache.update(model.version)
    assert (cache.use(model.uid), announced()) == (None, {})


def test_redis_is_told_again_what_it_has_lost(cache, model, announced, redis_client):
    serve(cache, model)
    redis_client.flushall()
    cache.register()
    assert announced() == {model.uid: 8}

    Membership(redis_client, CONSUMER).hold({model.uid: 0})
    cache.want([model.uid])
    assert (announced(), model.loads) == ({model.uid: 8}, 1)


def test_background_work_gets_the_memory_of_idle_versions_only(make_cache, model, monkeypatch):
    cache = make_cache(3 * SHARE)
    serve(cache, model)
    monkeypatch.setattr(model_cache, "_IDLE_SECONDS", 3600)
    assert [cache.can_spare(Memory(held)) for held in (2 * SHARE, 2 * SHARE + 1)] == [True, False]
    assert list(cache.versions()) == [model.uid]
    monkeypatch.setattr(model_cache, "_IDLE_SECONDS", 0)
    assert cache.can_spare(Memory(2 * SHARE + 1))
    assert not cache.versions()
    assert not cache.can_spare(Memory(3 * SHARE + 1))


def serve_elsewhere(client, *served, pool="default"):
    """Announce another worker that holds these models."""
    other = Membership(client, f"other-{pool}.1")
    other.register(pool, {model.uid: 8 for model in served})
    other.renew(WorkerReport(f"other-{pool}", "host", 1, pool, "cpu", 0, True))
    client.zadd(f"{keys.PREFIX}consumers", {other.consumer: 2**50})


def test_a_new_worker_loads_what_its_pool_serves_aliases_first_as_far_as_it_fits(
    make_cache, make_model, redis_client
):
    named, unnamed, foreign = map(make_model, ("named", "unnamed", "foreign"))
    Alias.objects.filter(version=unnamed.row).delete()
    Alias.objects.get_or_create(model=named.row.model, name="canary", version=named.row)
    serve_elsewhere(redis_client, named, unnamed)
    serve_elsewhere(redis_client, foreign, pool="gpu")
    cache = make_cache(versions=1)
    assert preloading.Preloader(redis_client, "worker", "default", cache).run(lambda: False)
    assert (named.loads, unnamed.loads, foreign.loads) == (1, 0, 0)


@pytest.mark.parametrize("refused", [False, True])
def test_a_new_worker_is_not_ready_while_it_cannot_load_what_others_serve(
    cache, model, redis_client, monkeypatch, refused
):
    monkeypatch.setattr(preloading, "_RETRY_SECONDS", 0)
    model.broken.touch()
    serve_elsewhere(redis_client, model)
    if refused:
        membership.note_refusal(redis_client, model.uid)
    preloader = preloading.Preloader(redis_client, "worker", "default", cache)
    assert preloader.run(lambda: model.loads == 2) is refused
    model.broken.unlink()
    assert preloader.run(lambda: False)
    assert (model.uid in cache.versions()) is not refused


@pytest.mark.parametrize("called", [False, True])
def test_a_version_with_no_alias_holds_up_a_new_worker_only_if_it_is_called(
    cache, model, redis_client, monkeypatch, called
):
    monkeypatch.setattr(preloading, "_RETRY_SECONDS", 0)
    Alias.objects.all().delete()
    model.broken.touch()
    serve_elsewhere(redis_client, model)
    if called:
        add_counts(redis_client, {str(model.row): Counter({"items:ok": 1})})
    preloader = preloading.Preloader(redis_client, "worker", "default", cache)
    assert preloader.run(lambda: model.loads == 2) is not called
