"""A model's process, with what ordinary code does in it."""

from contextlib import closing

import msgspec
import psutil
import pytest

from batchline.core.errors import BatchlineError
from tests.support import models
from tests.support.executors import run
from tests.support.inspected import loaded, pending
from tests.support.processes import wait_until
from workers.processes.instance import ProcessInstance
from workers.processes.messages import Load
from workers.processes.process import ModelProcess


def start(folder, predict):
    version = loaded(models.python_model(folder, predict), models.config("INT64")).version
    return closing(ProcessInstance(version, folder, "cpu", None, 1))


def test_a_fork_that_raises_does_not_answer_for_the_model(tmp_path):
    predict = """
        if x[0] == 7:
            if not (child := os.fork()):
                raise RuntimeError("the fork failed")
            for _ in range(300):
                if os.waitpid(child, os.WNOHANG)[0]:
                    break
                time.sleep(0.01)
        return {"y": x}
    """
    with start(tmp_path, predict) as instance:
        assert [run(instance, {"x": x}) for x in (7, 8, 9)] == [[{"y": x}] for x in (7, 8, 9)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_model_may_use_a_pool_of_processes(tmp_path, method):
    predict = f"""
        if x[0] == -7:
            import multiprocessing
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                x = pool.map(abs, x.tolist())
        return {{"y": x}}
    """
    with start(tmp_path, predict) as instance:
        assert run(instance, {"x": -7}) == [{"y": 7}]


def test_another_python_that_a_model_starts_gets_none_of_the_workers_packages(tmp_path):
    predict = """
        import subprocess, sys
        return {"y": [subprocess.call([sys.executable, "-S", "-c", "import numpy"])] * len(x)}
    """
    with start(tmp_path, predict) as instance:
        assert run(instance, {"x": 0}) == [{"y": 1}]


def test_the_reason_for_a_failed_load_is_read_though_the_process_has_ended(tmp_path):
    folder = models.python_model(tmp_path, load="raise RuntimeError('no weights')")
    version = pending(models.config())
    with closing(ModelProcess(version, None, 1)) as process:
        process.send(Load(msgspec.json.encode(version), str(folder), "cpu"))
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        # A wait that timed out just before the message came makes this call.
        process.deadline = float("inf")
        process.check()
        with pytest.raises(BatchlineError, match="no weights"):
            process.receive()
