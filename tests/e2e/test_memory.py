"""Budgets and leaks on a real worker. The host's memory is real, and the GPU is a stand-in."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import letters
from tests.support.generation import repeated, streaming, text_of
from tests.support.gpus import StandInGpus
from tests.support.models import python_model, tensor, write_files
from tests.support.processes import wait_until

MIB = 2**20
HOST_BUDGET, GPU_SIZE = 300 * MIB, 1000 * MIB
CONFIG = {
    "signature": {
        "inputs": [tensor("x", "INT64")],
        "outputs": [tensor(name, "INT64") for name in ("y", "pid", "held")],
    },
    "batching": {"max_items": 1},
    "examples": [{"inputs": {"x": 0}}],
}
LOAD = """
def hold_on_gpu(size):
    with open(f"{folder}/0/{{os.getpid()}}", "w") as file:
        file.write(str(size))
self.kept, self.on_gpu, self.hold_on_gpu = [], {on_gpu}, hold_on_gpu
hold_on_gpu(self.on_gpu)
"""
# The example, whose x is 0, shows none of what real items make the model take.
PREDICT = """
if x[0]:
    time.sleep({seconds})
    {take}
    self.hold_on_gpu(self.on_gpu)
held = sum(map(len, self.kept)) + self.on_gpu
return {{"y": 2 * x, "pid": [os.getpid() * bool(x[0])], "held": [held]}}
"""


class Site:
    """A worker on a stand-in GPU."""

    def __init__(self, stack, pids):
        self.stack = stack
        self.gpus = StandInGpus(stack.folder / "gpus", total=GPU_SIZE, pids=pids)
        stack.start_redis()
        stack.migrate()
        variables = {"LD_LIBRARY_PATH": self.gpus.folder}
        variables["BATCHLINE_WORKER_MEMORY_BYTES"] = HOST_BUDGET
        stack.worker = stack.start("worker", "--device", "cuda:0", **variables)
        stack.start_web()
        stack.wait_ready()

    def register(self, name, take="pass", on_gpu=0, seconds=0.11):
        load = LOAD.format(folder=self.gpus.folder, on_gpu=on_gpu)
        model = python_model(
            self.stack.folder / name, PREDICT.format(take=take, seconds=seconds), load
        )
        self.stack.register(name, model, CONFIG, trust_code=True)

    def call(self, name, count=1):
        """Make calls from three callers, check that each is answered, and return the outputs."""
        with ThreadPoolExecutor(3) as callers:
            numbers = range(1, count + 1)
            replies = list(callers.map(lambda x: self.stack.predict(name, {"x": x}), numbers))
        outputs = [reply.json()["results"][0]["outputs"] for reply in replies]
        assert [each["y"] for each in outputs] == [2 * x for x in numbers]
        return outputs

    def worker(self):
        (worker,) = self.stack.http.get("/api/v1/status").json()["workers"]
        return worker


@pytest.fixture(scope="module")
def sites(make_module_stack):
    made = {}

    def site(pids):
        if pids not in made:
            made[pids] = Site(make_module_stack(start=False), pids)
        return made[pids]

    return site


@pytest.fixture
def site(sites, request):
    site = sites(getattr(request, "param", "own"))
    yield site
    http, headers = site.stack.http, site.stack.manage_headers
    for model in http.get("/api/v1/status").json()["models"]:
        http.delete(f"/api/v1/models/{model['name']}", headers=headers).raise_for_status()
    wait_until(lambda: site.worker()["gpu_used_bytes"] == 0, "the GPU is empty")


either_pids = pytest.mark.parametrize(
    "site", ["own", pytest.param("foreign", marks=pytest.mark.heavy)], indirect=True
)


def pids(outputs):
    return {each["pid"] for each in outputs}


def test_a_process_that_leaks_is_replaced_between_batches(site):
    site.register("leaky", f"self.kept.append(b'x' * {40 * MIB})")
    outputs = site.call("leaky", 27)
    assert len(pids(outputs)) in (3, 4)
    assert max(each["held"] for each in outputs) < 2.5 * HOST_BUDGET
    assert sum(map(psutil.pid_exists, pids(outputs))) <= 1
    assert "whose memory keeps growing" in site.stack.cli("logs", "leaky@1").stdout


@pytest.mark.heavy
def test_a_rolling_batch_that_leaks_finishes_its_items_and_is_replaced(site):
    source = Path(letters.__file__).read_text() + "\nKEPT = []\n"
    source = source.replace("time.sleep(0.01)", "time.sleep(0.01); KEPT.append(b'x' * 700_000)")
    folder = write_files(site.stack.folder / "letters", {"model.py": source})
    site.stack.register("letters", folder, trust_code=True)
    for prompt, count in (("slow", 700), ("quick", 20)):
        with streaming(site.stack, "letters", prompt, None, 90_000, max_new_tokens=count) as events:
            assert text_of(events) == repeated(prompt, count)
    wait_until(lambda: "keeps growing" in site.stack.cli("logs", "letters@1").stdout, "the log")
    wait_until(lambda: site.worker()["memory_bytes"] < 700 * 700_000, "the memory is back")


@pytest.mark.heavy
def test_a_model_that_needs_more_than_it_showed_keeps_its_process(site):
    site.register("needy", f"self.kept = self.kept or [b'x' * {HOST_BUDGET + 50 * MIB}]")
    assert len(pids(site.call("needy", 8))) == 1
    wait_until(lambda: site.worker()["memory_bytes"] > HOST_BUDGET + 50 * MIB, "it is reported")


@either_pids
@pytest.mark.heavy
def test_a_process_that_leaks_is_replaced_before_the_gpu_is_full(site):
    site.register("steady", on_gpu=200 * MIB)
    steady = pids(site.call("steady"))
    site.register("leaky", f"self.on_gpu += {70 * MIB}", on_gpu=100 * MIB)
    outputs = site.call("leaky", 12)
    assert len(pids(outputs)) == 2
    assert max(each["held"] for each in outputs) + 200 * MIB < GPU_SIZE
    assert pids(site.call("steady")) == steady


@either_pids
def test_a_full_gpu_evicts_and_gets_the_memory_back(site):
    """Each is larger than the host's budget, which its bytes on the GPU do not count against."""
    processes = {}
    for name in "abc":
        site.register(name, on_gpu=310 * MIB)
        (processes[name],) = pids(site.call(name))
    assert [psutil.pid_exists(pid) for pid in processes.values()] == [False, True, True]
    wait_until(lambda: site.worker()["gpu_used_bytes"] == 620 * MIB, "the use is reported")
    assert "cuda:0 (0.6 of 1.0 GiB)" in site.stack.cli("status").stdout
    lines = site.stack.http.get("/metrics").text.splitlines()
    gauges = {line.split("{")[0]: line.split()[-1] for line in lines if "cuda:0" in line}
    assert float(gauges["batchline_gpu_used_bytes"]) == 620 * MIB
    assert float(gauges["batchline_gpu_total_bytes"]) == GPU_SIZE


@pytest.mark.heavy
def test_what_another_program_holds_on_the_gpu_is_not_promised_to_models(site):
    site.register("first", on_gpu=200 * MIB)
    site.gpus.hold(os.getpid(), 600 * MIB)
    site.register("second", on_gpu=200 * MIB)
    site.gpus.hold(os.getpid(), 0)
    assert site.worker()["loaded"] == ["second@1"]
