import pytest

from workers.execution.devices import resolve_devices


@pytest.fixture(scope="module")
def device():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if resolve_devices("auto") == ["cpu"] or torch.version.cuda is None:
        pytest.skip("needs a CUDA device and a CUDA build of PyTorch")
    return "cuda:0"


@pytest.fixture(scope="module")
def gpu_stack(device, make_module_stack):
    stack = make_module_stack(start=False)
    stack.start_redis()
    stack.migrate()
    stack.worker = stack.start("worker", "--device", device)
    stack.start_web()
    stack.wait_ready()
    return stack
