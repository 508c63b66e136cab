"""The watchdog, on a real Redis and over real child processes, with no Celery worker."""

import base64
import json
import os
import signal
import sys
import threading

import pytest

from batchline.store import keys
from batchline.store.membership import Membership, is_isolated, list_workers
from batchline.store.queue.consumer import Consumer, Unregistered
from tests.support.executors import executor_for, specs
from tests.support.processes import Process, wait_until
from tests.workers.queued import enqueue
from workers.supervision.watchdog import Watchdog

VERSION = executor_for(dict, specs(x=("FP32",)), specs(y=("FP32",))).version
# It announces itself as `WorkerProcess` does, and then hangs as a model might.
CHILD = """
import os, signal, sys
from pathlib import Path
from workers.supervision.shared_state import open_shared_state

signal.signal(signal.SIGTERM, signal.SIG_IGN)
state = open_shared_state(Path(sys.argv[1]))
state.pid = os.getpid()
state.life += 1
signal.pause()
"""


class Worker:
    """A running watchdog, and the children that it watches. The test plays Celery's part."""

    def __init__(self, client, folder):
        self.client, self.folder = client, folder
        self.watchdog = Watchdog("cpu", "default")
        self.state = self.watchdog.shared_state
        self.children = []

    def start_child(self):
        """Start the next child, and return it once the watchdog reports on it."""
        name = f"{self.watchdog.id}.{self.state.life + 1}"
        self.consumer = register(self.client, name)
        path = wait_until(self.drain_tasks)[0]["shared_state"]
        child = Process([sys.executable, "-c", CHILD, path], self.folder / "child.out")
        self.children.append(child)
        report = f"{keys.PREFIX}consumer:{name}"
        child.wait_until(lambda: self.client.hexists(report, "report"), "the first heartbeat")
        return child

    def drain_tasks(self):
        """Return the arguments of the drain tasks that wait in the broker, oldest first."""
        waiting = self.client.lrange(keys.CELERY_PREFIX + self.watchdog.queue.name, 0, -1)
        messages = [json.loads(message) for message in reversed(waiting)]
        assert all(message["headers"]["task"] == "batchline.drain" for message in messages)
        return [json.loads(base64.b64decode(message["body"]))[1] for message in messages]

    def tickets(self):
        return [task["ticket"] for task in self.drain_tasks()]

    def lease(self):
        return self.client.zscore(f"{keys.PREFIX}consumers", self.consumer.consumer)

    def wait_for_renewals(self, count):
        """Let the watchdog go round, before a test asserts that it has not done something."""
        for _ in range(count):
            before = self.lease()
            wait_until(lambda before=before: self.lease() > before, "a renewal")


def register(client, name):
    Membership(client, name).register("default", {VERSION.uid: 8})
    return Consumer(client, name, "default")


def claim(consumer):
    return consumer.claim(["live"], None).entries


@pytest.fixture
def worker(redis_client, tmp_path):
    worker, before = Worker(redis_client, tmp_path), set(threading.enumerate())
    worker.watchdog.start()
    threads = set(threading.enumerate()) - before
    yield worker
    worker.watchdog.stop()
    for thread in threads:
        thread.join()
    for child in worker.children:
        child.kill()


@pytest.mark.parametrize(("kind", "option"), [("runs", "run"), ("loads", "load")])
def test_child_is_killed_once_past_a_deadline_and_not_before(worker, caplog, kind, option):
    child = worker.start_child()
    worker.state.slots, deadline = 3, getattr(worker.state, kind)[2]
    deadline.set("uid", 600)
    worker.wait_for_renewals(2)
    assert child.alive

    deadline.set("uid", 0)
    assert child.wait() == -signal.SIGKILL
    assert f"a model passed its {option}_timeout_ms" in caplog.text


def test_a_hang_is_charged_to_the_version_that_hung(worker, redis_client):
    worker.start_child()
    enqueue(VERSION, {"x": 1})
    [entry] = claim(worker.consumer)
    other = register(redis_client, "other.1")
    worker.state.slots = 2
    worker.state.runs[0].set(VERSION.uid, 600)
    worker.state.runs[1].set("hung", 0)
    [returned] = wait_until(lambda: claim(other), "the entry to come back")
    assert (returned.id, returned.state.suspect) == (entry.id, False)
    assert [is_isolated(redis_client, uid) for uid in ("hung", VERSION.uid)] == [True, False]


def test_dead_childs_entries_are_handed_back_as_suspects(worker, redis_client, caplog):
    child = worker.start_child()
    request = enqueue(VERSION, {"x": 1}, {"x": 2})
    [entry] = claim(worker.consumer)
    other = register(redis_client, "other.1")
    assert not entry.state.suspect
    assert not claim(other)

    # The sweeper would do the same when the lease ran out, so that must not happen first.
    worker.wait_for_renewals(1)
    child.kill()
    [returned] = wait_until(lambda: claim(other), "the entry to come back")
    assert (returned.id, returned.state.suspect) == (entry.id, True)
    assert [(work.request, work.block.indexes) for work in returned.work] == [(request, [0, 1])]
    assert "stopped answering" not in caplog.text
    assert list_workers(redis_client) == []
    with pytest.raises(Unregistered):
        claim(worker.consumer)


def test_child_that_nobody_has_waited_for_counts_as_dead(worker, caplog):
    worker.start_child().send_signal(signal.SIGKILL)
    wait_until(lambda: worker.lease() is None, "the zombie to be reaped")
    assert "stopped answering" not in caplog.text


def test_new_child_takes_over_the_entries_of_the_last(worker, caplog):
    worker.start_child()
    enqueue(VERSION, {"x": 1})
    [entry] = claim(worker.consumer)
    worker.start_child()
    assert [each.id for each in wait_until(lambda: claim(worker.consumer))] == [entry.id]
    assert "stopped answering" not in caplog.text


def test_death_isolates_the_versions_that_the_child_was_loading_or_running(worker, redis_client):
    child = worker.start_child()
    worker.state.slots = 1
    worker.state.runs[0].set("running", 600)
    worker.state.loads[0].set("loading", 600)
    worker.state.loads[1].uid = b"finished"
    child.kill()
    wait_until(lambda: worker.state.reaped == 1, "the child to be reaped")
    isolated = [is_isolated(redis_client, uid) for uid in ("running", "loading", "finished")]
    assert isolated == [True, True, False]


def test_lease_is_renewed_for_a_child_that_cannot_run(worker, redis_client):
    worker.start_child().send_signal(signal.SIGSTOP)
    worker.wait_for_renewals(2)
    [report] = list_workers(redis_client)
    assert (report.id, report.pid) == (worker.watchdog.id, os.getpid())
    assert (report.pool, report.device, report.loaded) == ("default", "cpu", [VERSION.uid])
    assert report.memory_bytes > 0


def test_worker_takes_work_from_its_first_drain_task_until_it_stops(worker, redis_client):
    worker.start_child()
    assert not list_workers(redis_client)[0].takes_work
    worker.state.draining = True
    wait_until(lambda: list_workers(redis_client)[0].takes_work)
    worker.state.stopping = True
    wait_until(lambda: not list_workers(redis_client)[0].takes_work)


def test_entries_of_another_worker_whose_lease_ran_out_are_taken_back(worker, redis_client):
    worker.start_child()
    enqueue(VERSION, {"x": 1})
    [entry] = claim(register(redis_client, "vanished.1"))
    redis_client.zadd(f"{keys.PREFIX}consumers", {"vanished.1": 1})
    assert [each.id for each in wait_until(lambda: claim(worker.consumer))] == [entry.id]


def test_one_drain_task_waits_behind_the_one_that_runs(worker):
    worker.state.draining = True
    worker.start_child()
    sent = worker.state.answered = worker.state.sent
    wait_until(lambda: worker.state.sent > sent, "the next drain task")
    # This is longer than the watchdog waits before it sends a lost task again.
    worker.wait_for_renewals(4)
    assert worker.tickets() == list(range(1, sent + 2))
    task = worker.drain_tasks()[-1]
    assert (task["worker"], task["device"], task["pool"]) == (worker.watchdog.id, "cpu", "default")


def test_drain_task_that_redis_lost_is_sent_again(worker, redis_client):
    lost = wait_until(worker.tickets)[-1]
    redis_client.flushall()
    assert wait_until(worker.tickets)[0] > lost


def test_drain_task_that_died_with_the_child_is_sent_again(worker):
    worker.state.draining = True
    child = worker.start_child()
    sent = worker.state.sent
    child.kill()
    wait_until(lambda: sent + 1 in worker.tickets(), "another drain task")
    assert not worker.state.draining


def test_stopping_worker_gets_no_drain_task_and_keeps_its_lease(worker):
    worker.state.draining = True
    worker.start_child()
    worker.state.stopping = True
    worker.wait_for_renewals(1)
    tickets, worker.state.answered = worker.tickets(), worker.state.sent
    worker.wait_for_renewals(2)
    assert worker.tickets() == tickets
