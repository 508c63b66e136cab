import re
import resource
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchline.home import Home
from tests.support.gated_model import GatedModel, outputs
from tests.support.processes import free_port, is_running, wait_until


def services(process, word):
    """The direct children whose command line has the word."""
    return [
        child
        for child in process.children()
        if is_running(child) and child.ppid() == process.pid and word in " ".join(child.cmdline())
    ]


def test_up_restarts_what_dies_and_finishes_its_work_when_stopped(make_stack, tmp_path):
    stack = make_stack(start=False)
    # A user's own file must not hide the app of the same name from the children.
    (stack.folder / "inference.py").write_text("raise SystemExit('the wrong module')")
    up = stack.start_up()
    model = GatedModel(tmp_path)
    model.register(stack, "double")
    seen = up.children()

    for word in ("cli serve", "cli worker", "-server"):
        [service] = services(up, word)
        service.kill()
    up.wait_until(lambda: up.log.count("starting it again") >= 3, "three restarts")
    up.wait_until(lambda: stack.predict("double", {"x": 1}).status_code == 200, "a prediction")

    with ThreadPoolExecutor() as threads:
        call = threads.submit(stack.predict, "double", {"x": model.HELD})
        model.wait_until_held()
        seen += up.children()
        up.send_signal(signal.SIGTERM)
        up.wait_until(lambda: stack.status_of("/healthz") is None, "new callers are refused")
        model.open()
        assert outputs(call.result())["y"] == 2 * model.HELD
    assert up.wait() == 0
    assert not list(filter(is_running, seen))


def test_up_without_workers_shares_its_settings_and_leaves_nothing_when_killed(
    make_stack, tmp_path
):
    stack = make_stack(start=False)
    store = f"file://{tmp_path}/store"
    up = stack.start_up("--workers", 0, "--web-processes", 2, BATCHLINE_STORAGE_URL=store)
    assert (len(services(up, "cli serve")), services(up, "cli worker")) == (2, [])
    assert stack.status_of("/readyz") == 503
    curl = shlex.split(re.search("curl .*", up.log)[0])
    assert subprocess.run([*curl, "--fail", "--noproxy", "*"]).returncode == 0

    # Neither this worker nor `register` is given the store's address.
    stack.start_worker()
    GatedModel(tmp_path).register(stack, "double")
    assert outputs(stack.predict("double", {"x": 4}))["y"] == 8
    assert list((tmp_path / "store").glob("*/model.py"))

    children = up.children()
    up.terminate(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, children)), "its children to end")
    assert Home(stack.home).shared_settings() == {}


def test_up_stopped_while_it_starts_leaves_nothing(make_stack):
    up = make_stack(start=False).start("up", "--port", 0)
    up.wait_until(lambda: services(up, "_welcome"), "the migration")
    children = up.children()
    assert up.terminate(signal.SIGINT) == 0
    assert not list(filter(is_running, children))
    assert "Traceback" not in up.log


FEW_OPEN_FILES = """
import resource
from batchline.cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
main({})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_up_raises_the_soft_limit_of_open_files_for_all_it_starts(make_stack):
    up = make_stack(start=False).start_python(FEW_OPEN_FILES.format(["up", "--port", "0"]))
    [child] = up.wait_until(lambda: services(up, "_welcome"), "the migration")
    assert child.rlimit(resource.RLIMIT_NOFILE) == (1000, 1000)


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_a_worker_raises_the_soft_limit_of_open_files(make_stack):
    site = make_stack(start=False)
    site.start_redis()
    site.migrate()
    worker = site.start_python(FEW_OPEN_FILES.format(["worker", "--device", "cpu"]))
    worker.wait_until(lambda: "worker ready" in worker.log, "the engine")
    assert {child.rlimit(resource.RLIMIT_NOFILE) for child in worker.children()} == {(1000, 1000)}


def test_serve_answers_grpc_too_and_stops_cleanly(stack, make_stack):
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    beside = make_stack(start=False, **stack.env)
    port = free_port()
    web = beside.start_web("--grpc-port", port, "--processes", 2)
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        reply = HealthStub(channel).Check(HealthCheckRequest(), timeout=60, wait_for_ready=True)
    assert reply.status == HealthCheckResponse.SERVING
    children = web.children()
    assert web.terminate() == 0
    assert not list(filter(is_running, children))


TWO_DEVICES = """
import workers.execution.devices
from batchline.cli import main
workers.execution.devices.resolve_devices = lambda choice: ["cpu", "cpu"]
main(["worker", "--pool", "twins", "--health-port", "{}"])
"""


def test_worker_runs_a_process_for_each_device(stack, make_stack):
    """The CPU twice stands in for two GPUs."""
    port = free_port()
    worker = make_stack(start=False, **stack.env).start_python(TWO_DEVICES.format(port))
    url = f"http://127.0.0.1:{port}"
    worker.wait_until(lambda: stack.status_of("/readyz", url) == 200, "both are ready")
    worker.wait_until(lambda: worker.log.count('"pool":"twins"') == 2, "two workers")
    assert len(services(worker, "--pool twins --device cpu")) == 2
    children = worker.children()
    assert worker.terminate() == 0
    assert not list(filter(is_running, children))
