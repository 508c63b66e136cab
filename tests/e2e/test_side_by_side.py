"""Versions that run at the same time on one worker, and what one can do to the others."""

import json
import os
import signal
from functools import partial

import numpy as np
import psutil
import pytest
from onnx import helper

from tests.support import models
from tests.support.probe import EXITS, HANGS, HELD, Probe, background, finished, results
from tests.support.processes import free_port, wait_until

ENDLESS = 10**15


@pytest.fixture(scope="module")
def site(make_module_stack, tmp_path_factory):
    site = make_module_stack(
        BATCHLINE_SECRET_KEY="key-hush" * 8,
        AWS_SECRET_ACCESS_KEY="aws-hush",
        TEAM_PASSWORD="team-hush",
        FEATURES_URL="features",
        BATCHLINE_MODEL_VARIABLES="FEATURES_*",
    )
    site.register("quick", models.scale_onnx(tmp_path_factory.mktemp("quick")))
    return site


def quick_answers(site):
    return results(site.predict("quick", {"x": 2}, timeout_ms=20_000)) == [4]


def engine_pid(site):
    return next(child.pid for child in site.worker.children() if child.ppid() == site.worker.pid)


def has_ended(process):
    """A process is a zombie once its first thread is, and has ended once the others have."""
    try:
        return (process.status(), process.num_threads()) == (psutil.STATUS_ZOMBIE, 1)
    except psutil.NoSuchProcess:
        return True


def counting_onnx(folder):
    """Counts up to the batch's largest x, so one item can make a quick model run for ever."""
    count = models.edge("n", "INT64", [])
    body = helper.make_graph(
        [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Add", ["n", "i"], ["m"])],
        "body",
        [models.edge("i", "INT64", []), models.edge("go", "BOOL", []), count],
        [models.edge("on", "BOOL", []), models.edge("m", "INT64", [])],
    )
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["turns"], keepdims=0),
        helper.make_node("Loop", ["turns", "true", "zero"], ["total"], body=body),
        helper.make_node("Min", ["total", "zero"], ["nothing"]),
        helper.make_node("Add", ["x", "nothing"], ["y"]),
    ]
    weights = {"true": np.bool_(True), "zero": np.int64(0)}
    edges = [models.edge("x", "INT64")], [models.edge("y", "INT64")]
    return models.save_onnx(folder, models.onnx_graph(nodes, *edges, weights))


def test_a_model_that_holds_the_gil_holds_up_no_other(site, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    predict = f"""
        if x[0] == 7:
            import ctypes
            open({str(tmp_path / "held")!r}, "w").close()
            ctypes.PyDLL(None).open({os.fsencode(pipe)!r}, os.O_RDONLY)
        return {{"y": x}}
    """
    source = models.python_model(tmp_path / "model", predict)
    site.register("gil", source, models.config("INT64"), trust_code=True)
    other = Probe(site, "beside-gil")
    held = background(site.predict, "gil", {"x": 7}, timeout_ms=80_000)
    wait_until((tmp_path / "held").exists, "the model to take the GIL")
    assert quick_answers(site)
    assert results(other.predict(3)) == [6]
    assert not held.done()
    pipe.write_bytes(b"")
    assert results(held.result()) == [7]


def test_concurrency_is_how_many_batches_run_at_once_and_can_be_edited(site):
    probe = Probe(site, "threefold", max_items=1, concurrency=3)
    calls = [background(probe.predict, HELD, timeout_ms=80_000) for _ in range(5)]
    probe.wait_queued(5)
    wait_until(lambda: len(probe.calls) == 3, "three batches")
    assert quick_answers(site)
    # The first load was the inspection's.
    assert (len(probe.calls), len(set(probe.loads[1:]))) == (3, 3)

    edit = {"config": {"batching": {"concurrency": 4}}}
    path = "/api/v1/models/threefold/versions/1"
    site.http.patch(path, json=edit, headers=site.manage_headers).raise_for_status()
    wait_until(lambda: len(probe.calls) == 4, "a fourth batch")
    probe.release()
    assert [results(call.result()) for call in calls] == [[2 * HELD]] * 5


def test_a_users_runtime_runs_one_batch_at_a_time_by_default(site):
    probe = Probe(site, "single", max_items=1)
    probe.hold()
    waiting = background(probe.predict, 3)
    probe.wait_queued(2)
    assert quick_answers(site)
    assert probe.seen == [HELD]
    probe.release()
    assert results(waiting.result()) == [6]


@pytest.mark.parametrize(("poison", "told"), [(EXITS, "status 1"), (HANGS, "run_timeout_ms")])
def test_a_crash_or_a_hang_is_charged_to_its_own_batch(site, poison, told):
    bystander = Probe(site, f"bystander{poison}")
    culprit = Probe(site, f"culprit{poison}", run_timeout_ms=1000)
    location, engine, loads = bystander.hold(), engine_pid(site), bystander.loads
    assert results(culprit.predict(3, poison, timeout_ms=80_000)) == [6, "worker_crashed"]
    bystander.release()
    assert finished(site, location) == [2 * HELD]
    assert (bystander.calls, bystander.loads, engine_pid(site)) == ([[HELD]], loads, engine)
    wait_until(lambda: told in site.cli("logs", culprit.ref).stdout, "the log to say why")


def test_a_crash_spares_the_other_batches_of_its_version(site):
    probe = Probe(site, "twofold", concurrency=2)
    location = probe.hold()
    assert results(probe.predict(EXITS, timeout_ms=80_000)) == ["worker_crashed"]
    probe.release()
    assert (finished(site, location), probe.seen.count(HELD)) == ([2 * HELD], 1)


def test_a_process_that_dies_while_idle_costs_no_item_its_batch(site):
    probe = Probe(site, "idle")
    process = psutil.Process(int(probe.loads[-1]))
    process.kill()
    wait_until(lambda: has_ended(process))
    assert results(probe.predict(3, 4)) == [6, 8]
    assert probe.calls == [[3, 4]]


def test_a_models_process_gets_no_secret_and_no_server(site, tmp_path):
    load = f"""
        import json, sys
        seen = {{"variables": dict(os.environ), "modules": list(sys.modules)}}
        with open({str(tmp_path)!r} + f"/{{os.getpid()}}.json", "w") as file:
            json.dump(seen, file)
    """
    source = models.python_model(tmp_path / "model", 'return {"y": x}', load)
    site.register("curious", source, models.config(), trust_code=True)
    inspected, served = (json.loads(file.read_text()) for file in tmp_path.glob("*.json"))
    for seen in (inspected, served):
        assert "hush" not in str(seen["variables"])
        assert not [name for name in seen["variables"] if name.startswith("BATCHLINE_")]
        assert seen["variables"]["FEATURES_URL"] == "features"
        assert not {"django", "celery", "redis"} & set(seen["modules"])


def test_a_graph_that_turns_out_slow_holds_up_no_other_and_is_then_isolated(site, tmp_path):
    config = {"batching": {"run_timeout_ms": 4000}}
    site.register("counting", counting_onnx(tmp_path), config)
    for _ in range(20):
        assert results(site.predict("counting", {"x": 3})) == [3]
    engine = psutil.Process(engine_pid(site))
    before = engine.cpu_times().user
    hung = background(site.predict, "counting", {"x": ENDLESS}, {"x": 5}, timeout_ms=80_000)
    wait_until(lambda: engine.cpu_times().user > before + 0.2, "the graph to spin")
    assert quick_answers(site)
    assert engine.is_running()

    wait_until(lambda: not engine.is_running(), "the watchdog")
    wait_until(site.worker.children, "another process")
    second = engine_pid(site)
    assert results(hung.result()) == ["worker_crashed", 5]
    assert engine_pid(site) == second


def test_models_processes_end_with_their_worker(site):
    probe = Probe(
        site, "orphan", load="self.helper = __import__('subprocess').Popen(['sleep', '99'])"
    )
    location = probe.hold()
    model = psutil.Process(int(probe.loads[-1]))
    family = [model, *model.children()]
    assert len(family) == 2
    os.kill(engine_pid(site), signal.SIGKILL)
    for process in family:
        wait_until(partial(has_ended, process))
    probe.release()
    assert finished(site, location) == [2 * HELD]


def test_a_remote_call_holds_up_no_other(make_stack):
    """The remote server is this one, so its model must run while the call to it waits."""
    port = free_port()
    site = make_stack(start=False)
    site.env["BATCHLINE_ALLOWED_URLS"] = url = f"http://127.0.0.1:{port}"
    site.start_redis()
    site.migrate()
    site.start_worker(BATCHLINE_REMOTE_TOKENS=f"{url}={site.key}")
    site.start_web(port=port)
    probe = Probe(site, "behind", max_items=1, concurrency=2)
    site.register("front", f"{url}/v2/models/behind")
    probe.forget()
    held = background(site.predict, "front", {"x": HELD})
    wait_until(lambda: probe.calls, "the first call to arrive")
    assert (results(site.predict("front", {"x": 3})), held.done()) == ([6], False)
    probe.release()
    assert results(held.result()) == [2 * HELD]
