"""A pool's backlog in seconds of work, and what waits for a pool that scales to zero."""

from collections import Counter
from datetime import timedelta
from unittest.mock import ANY

import pytest
import redis
from click.testing import CliRunner
from django.utils import timezone
from django.utils.html import strip_tags
from msgspec.structs import replace

from batchline.cli import main
from batchline.core.config.version_config import parse_config
from batchline.store.membership import Membership, WorkerReport
from batchline.store.queue.pipeline_consumer import DRIVERS_POOL
from batchline.store.telemetry.counters import add_counts
from inference.models import Job
from inference.observability import health
from inference.observability.backlog import pool_report, time_wakings
from inference.observability.metrics import exposition
from registry.models import AliasMove
from registry.releases import aliases
from registry.versions import optimizations, publish
from registry.versions.pools import why_unserved
from tests.inference.pipelines.graphs import manifest, step
from tests.store.queues import Queues, request, stored
from tests.support.models import write_files


@pytest.fixture
def queues(redis_client, redis_url, settings):
    settings.BATCHLINE_SCALE_TO_ZERO_POOLS = ["gpu"]
    queues = Queues(redis_client, redis_url)
    yield queues
    queues.close()


@pytest.fixture
def model(queues, ready):
    """m@1 in the pool gpu."""
    return ready(pool="gpu").snapshot()


def measure(client, seconds):
    """Have m@1 run 10 items of so many seconds each."""
    counts = {"queue_seconds:1": 10, "worker_microseconds": round(seconds * 1e7)}
    add_counts(client, {"m@1": Counter(counts)})


def backlog(pool="gpu", recent=0):
    return pool_report(pool, recent)["backlog_seconds"]


def start_worker(client, *loaded, name="w"):
    worker = Membership(client, f"{name}.1")
    worker.register("gpu", dict.fromkeys(loaded, 1))
    worker.renew(WorkerReport(name, "host", 1, "gpu", "cpu", 1, True))


def fed_job(**fields):
    until = timezone.now() + timedelta(minutes=5)
    fields = {"model_name": "m", "version_number": 1, "leased_until": until} | fields
    return Job.objects.create(**fields)


def test_the_backlog_is_the_items_times_what_one_has_cost(queues, model):
    assert (backlog(), pool_report("gpu")["state"]) == (0, "asleep")
    queues.send_together(
        request("a", 30, to=model, lane="background", record=stored(30)), request("b", 4, to=model)
    )
    # Nothing is known of it, so one worker starts.
    assert (backlog(), pool_report("gpu")["state"]) == (1, "waking")
    measure(queues.client, 0.5)
    assert (backlog(), pool_report("gpu")["live_seconds"], backlog("default")) == (17, 0, 0)
    start_worker(queues.client, model.uid)
    assert pool_report("gpu") == {
        "name": "gpu",
        "state": "running",
        "workers": 1,
        "busy_workers": ANY,
        "backlog_seconds": 17,
        "live_seconds": 2,
    }
    assert b'batchline_pool_backlog_seconds{pool="gpu"} 17.0' in exposition(lambda _: True)


def test_a_pool_that_keeps_up_has_no_backlog_and_still_needs_its_workers(queues, model):
    measure(queues.client, 9)
    assert pool_report("gpu", 0)["busy_workers"] == 0
    start_worker(queues.client)
    assert pool_report("gpu", 0)["busy_workers"] == 1
    for name in "abc":
        start_worker(queues.client, name=name)
    report = pool_report("gpu", 0)
    # 90 s of work, within the last 30 to 60.
    assert (report["backlog_seconds"], 1.5 <= report["busy_workers"] <= 3) == (0, True)


def test_a_cost_is_remembered_for_a_week(queues, model):
    measure(queues.client, 0.5)
    backlog()
    series = "bl1:series:m@1"
    queues.client.hdel(series, *(f for f in queues.client.hkeys(series) if f.startswith(b"30:")))
    queues.send_together(request("a", 6, to=model))
    assert backlog() == 3


def test_a_job_counts_the_rows_that_it_has_yet_to_queue(queues, model):
    measure(queues.client, 0.01)
    job = fed_job(rows=50_000, done_rows=10_000)
    fed_job(rows=10**6, leased_until=timezone.now())
    queues.send_together(request("a", 100, to=model, lane="background"))
    assert backlog() == 400
    Job.objects.filter(pk=job.pk).update(status="cancelled")
    assert backlog() == 1


def test_a_pipelines_work_counts_where_its_steps_run(queues, model, tmp_path):
    write_files(tmp_path / "chain", {"pipeline.yaml": manifest([step("m")], "m")})
    row = publish.create_version("chain", tmp_path / "chain", parse_config({}))
    assert (backlog(), backlog("default")) == (1, 1)
    publish.mark_ready(row, row.config, row.inspection)
    assert (backlog(), backlog("default")) == (0, 0)
    add_counts(queues.client, {"chain@1": Counter({"items:ok": 1})})
    assert (backlog(recent=60), backlog("default", recent=60)) == (0.001, 0)

    measure(queues.client, 0.5)
    driven = replace(row.snapshot(), config=replace(row.config, pool=DRIVERS_POOL))
    queues.send_together(request("a", 8, to=driven, lane="background", record=stored(8)))
    fed_job(model_name="chain", steps={"m": "m@1"}, rows=12)
    assert (backlog(), backlog("default")) == (10, 0)


def test_work_that_queues_no_item_wakes_its_pool(model, onnx_file, worker):
    row = publish.create_version("m", onnx_file.parent, parse_config({"pool": "gpu"}))
    assert (backlog(), backlog("default")) == (1, 0)
    worker.work()
    aliases.request_move("m", "live", 2)
    assert backlog() == 1
    worker.work()
    asker = {"allow_loss": False, "may_trust_code": False, "created_by": ""}
    optimization = optimizations.request_optimization(row, **asker)
    assert backlog() == 1
    optimizations.cancel(optimization)
    assert backlog() == 0


def test_a_caller_who_came_between_two_polls_wakes_the_pool(queues, model):
    add_counts(queues.client, {"m@1": Counter({"items:deadline_exceeded": 1})})
    assert (backlog(recent=60), backlog(recent=0)) == (0.001, 0)


def test_a_sleeping_pool_is_no_problem_until_its_worker_is_overdue(queues, model, monkeypatch):
    # It would close the connection that holds this test's transaction.
    monkeypatch.setattr("django.db.connection.close_if_unusable_or_obsolete", lambda: None)

    def problems():
        return health.status()["problems"], why_unserved("gpu"), health.readiness()["worker"]

    queues.send_together(request("a", to=model))
    time_wakings()
    assert problems() == ([], None, True)
    queues.client.decrby("bl1:pool:gpu:waking", 600)
    time_wakings()
    remedy = "check its autoscaler, which has had 600 s"
    assert problems() == (
        [f"no worker takes work in the pool gpu; {remedy}"],
        f"no worker of the pool 'gpu' is running; {remedy}",
        False,
    )
    start_worker(queues.client)
    time_wakings()
    Membership(queues.client, "w.1").leave(died=False)
    assert problems() == ([], None, True)


def test_the_control_room_and_status_show_a_pool_that_is_waking(queues, model, admin_client):
    queues.send_together(request("a", to=model))
    page = strip_tags(admin_client.get("/admin/").text)
    printed = CliRunner().invoke(main, ["status"]).stdout
    assert all("gpu waking 0 1.0 s" in " ".join(text.split()) for text in (page, printed))


@pytest.mark.parametrize(("minutes", "status"), [(9, "pending"), (11, "failed")])
def test_a_move_waits_for_a_first_worker_but_not_for_ever(model, ready, minutes, status):
    ready(pool="gpu")
    aliases.request_move("m", "live", 2)
    AliasMove.objects.update(leased_until=timezone.now() - timedelta(minutes=minutes))
    time_wakings()
    assert AliasMove.objects.latest("pk").status == status


def test_a_backlog_that_cannot_be_read_is_never_zero(queues, settings, tmp_path):
    settings.BATCHLINE_POOL_REDIS_URLS = {"gpu": f"unix://{tmp_path}/absent"}
    with pytest.raises(redis.ConnectionError):
        backlog()
    assert backlog("default") == 0
