import pytest

from batchline import BatchlineError, ModelError
from tests.support.executors import executor_for, run, specs
from tests.support.gpus import StandInGpus
from workers.execution import batch_capacity
from workers.execution.devices import is_out_of_memory, poisons_device, resolve_devices
from workers.execution.executor import BrokenProcess

RAGGED = specs(x=("INT64", -1)), specs(y=("INT64", -1))
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"
ASSERT = "CUDA error: device-side assert triggered"
IN_XGBOOST = "[10:02:11] src/common/common.cu:16: device_helpers.cuh: 393:"


class XGBoostError(ValueError):
    """Has the name and the base of the class in xgboost.core."""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Puts a libcuda with this many devices, or with this error, first on the library path."""

    def install(count, status=0):
        StandInGpus(tmp_path, count, status=status)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    return install


def test_auto_is_every_visible_gpu(driver):
    driver(2)
    assert resolve_devices("auto") == ["cuda:0", "cuda:1"]
    assert resolve_devices("cuda:1") == ["cuda:1"]
    assert resolve_devices("cpu") == ["cpu"]
    with pytest.raises(BatchlineError, match=r"cuda:2 was asked for.*only cuda:0, cuda:1"):
        resolve_devices("cuda:2")


def test_cuda_where_there_is_none_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_devices("auto") == ["cpu"]
    with pytest.raises(BatchlineError, match="sees no CUDA device"):
        resolve_devices("cuda:0")
    with pytest.raises(BatchlineError, match="expected auto, cpu or cuda:N, got 'gpu'"):
        resolve_devices("gpu")


def test_broken_driver_is_not_a_silent_cpu_run(driver):
    driver(1, status=803)
    with pytest.raises(BatchlineError, match="CUDA error 803"):
        resolve_devices("auto")


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        (RuntimeError(OUT_OF_MEMORY), "memory"),
        (RuntimeError("CUDA error: out of memory"), "memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED in cublasCreate"), "memory"),
        (Exception("Failed to allocate memory for requested buffer of size 9"), "memory"),
        (MemoryError(), "memory"),
        (RuntimeError(ASSERT), "poison"),
        (RuntimeError("Traceback of TorchScript\n" * 500 + ASSERT), "poison"),
        (Exception("CUDA failure 700: an illegal memory access was encountered"), "poison"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), "poison"),
        (XGBoostError(f"{IN_XGBOOST} cudaErrorIllegalAddress: an illegal memory access"), "poison"),
        (XGBoostError(f"{IN_XGBOOST} cudaErrorMemoryAllocation: out of memory"), "memory"),
        (XGBoostError(f"Found a category not in the training set: `{ASSERT}`"), None),
        (XGBoostError("Check failed: valid: Input data contains `inf`"), None),
        (RuntimeError("CUDA error: invalid configuration argument"), None),
        (RuntimeError("Expected all tensors to be on the same device, cuda:0 and cpu"), None),
        (ValueError(f"could not convert string to float: '{ASSERT}'"), None),
    ],
)
def test_errors_are_told_apart(error, meaning):
    assert is_out_of_memory(error) == (meaning == "memory")
    assert poisons_device(error) == (meaning == "poison")


def cramped(inputs):
    """Has room for 40 numbers, and none at all for the number 13."""
    if inputs["x"].size > 40 or (inputs["x"] == 13).any():
        raise RuntimeError(OUT_OF_MEMORY)
    return {"y": inputs["x"]}


def sizes_of_calls(executor, rows):
    executor.runtime.calls.clear()
    assert run(executor, *({"x": row} for row in rows)) == [{"y": row} for row in rows]
    return [call["x"][0] for call in executor.runtime.calls]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_out_of_memory_halves_the_batch_and_remembers(device):
    executor = executor_for(cramped, *RAGGED, device=device)
    long = [[100 + n] * 10 for n in range(16)]
    assert sizes_of_calls(executor, long) == [16, 8, 4, 4, 4, 4]
    assert sizes_of_calls(executor, long) == [4, 4, 4, 4]
    assert sizes_of_calls(executor, [[100 + n] for n in range(32)]) == [32]


def test_full_batches_are_tried_again_later(monkeypatch):
    monkeypatch.setattr(batch_capacity, "REMEMBER_SECONDS", -1)
    executor = executor_for(cramped, *RAGGED)
    assert sizes_of_calls(executor, [[1] * 10] * 8) == [8, 4, 4]
    assert sizes_of_calls(executor, [[1] * 10] * 8) == [8, 4, 4]


def test_item_that_never_fits_fails_alone_and_shrinks_no_batch():
    executor = executor_for(cramped, *RAGGED)
    *good, bad = run(executor, *({"x": [n]} for n in range(6, 14)))
    assert good == [{"y": [n]} for n in range(6, 13)]
    assert isinstance(bad, ModelError)
    assert sizes_of_calls(executor, [[1]] * 8) == [8]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_poisoned_context_stops_the_run_at_once(device):
    def poisoned(inputs):
        raise RuntimeError(ASSERT)

    executor = executor_for(poisoned, *RAGGED, device=device, batching={"max_items": 2})
    with pytest.raises(BrokenProcess, match="device-side assert"):
        run(executor, *[{"x": [1]}] * 6)
    assert len(executor.runtime.calls) == 1
