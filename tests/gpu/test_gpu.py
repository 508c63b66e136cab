"""What needs a CUDA device. Nothing here uses the network."""

import numpy as np
import pytest

from tests.support.models import config, python_model, tensor
from tests.support.processes import wait_until
from workers.execution.devices import resolve_devices
from workers.memory.gpu import Gpu

pytestmark = [pytest.mark.gpu, pytest.mark.heavy, pytest.mark.timeout(600)]

ON_DEVICE = "import torch\nself.torch, self.device = torch, device"


def results_of(reply, name="y"):
    return [
        r["outputs"][name] if "outputs" in r else r["error"]["code"]
        for r in reply.json()["results"]
    ]


def test_auto_finds_the_devices_that_torch_finds(device):
    import torch

    assert resolve_devices("auto") == [f"cuda:{n}" for n in range(torch.cuda.device_count())]


def test_python_version_runs_torch_on_the_device(gpu_stack, device, tmp_path):
    predict = """
        y = self.torch.from_numpy(x).to(self.device) * 2
        return {"y": y.cpu().numpy(), "device": [str(y.device)] * len(x)}
    """
    outputs = [tensor("y"), tensor("device", "STRING")]
    signature = {"signature": {"inputs": [tensor("x")], "outputs": outputs}}
    gpu_stack.register("twice", python_model(tmp_path, predict, ON_DEVICE), signature, True)
    reply = gpu_stack.predict("twice", *({"x": n} for n in range(300)))
    assert results_of(reply) == [2 * n for n in range(300)]
    assert set(results_of(reply, "device")) == {device}


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("fp16", 1e-2), ("bf16", 5e-2)])
def test_exported_model_matches_the_cpu_in_each_precision(gpu_stack, tmp_path, precision, error):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU(), torch.nn.Linear(64, 3))
    rows = torch.randn(500, 8)
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(model, (rows,), dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    options = {"runtime_options": {"precision": precision}}
    ref = gpu_stack.register(f"exported-{precision}", tmp_path / "m.pt2", options, True)
    results = gpu_stack.predict(ref, *({"input": row} for row in rows.tolist())).json()["results"]
    got = [next(iter(result["outputs"].values())) for result in results]
    np.testing.assert_allclose(got, model(rows).detach(), atol=error)


def test_padded_texts_match_the_cpu(gpu_stack, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.support.tiny_transformers import TEXTS, tiny_bert

    gpu_stack.register("bert", tiny_bert(tmp_path))
    library = transformers.pipeline("text-classification", str(tmp_path), top_k=None, device="cpu")
    expected = [[entry["score"] for entry in entries] for entries in library(TEXTS)]
    reply = gpu_stack.predict("bert", *({"text": text} for text in TEXTS * 80))
    np.testing.assert_allclose(results_of(reply, "scores"), expected * 80, atol=5e-3)


def test_nvml_sees_a_versions_memory_and_that_it_is_given_back(gpu_stack, device, tmp_path):
    gpu, size = Gpu(device), 2**30
    before = gpu.read().used
    load = f"{ON_DEVICE}\nself.held = torch.ones({size}, dtype=torch.uint8, device=device)"
    gpu_stack.register("held", python_model(tmp_path, load=load), config("INT64"), True)
    code = "from registry.models import ModelVersion as V\n"
    code += "print(V.objects.get(model__name='held').inspection.device_bytes)"
    assert size <= int(gpu_stack.python(code)) < 2 * size
    assert gpu.read().used >= before + size
    gpu_stack.http.delete(
        "/api/v1/models/held", headers=gpu_stack.manage_headers
    ).raise_for_status()
    wait_until(lambda: gpu.read().used < before + size // 2, "the memory is free")


def test_real_leak_replaces_the_process_before_the_device_is_full(gpu_stack, tmp_path):
    predict = """
        time.sleep(0.2)
        each = self.torch.cuda.get_device_properties(self.device).total_memory // 20
        if x[0] > 1000:
            self.kept.append(self.torch.empty(each, dtype=self.torch.uint8, device=self.device))
        return {"y": x}
    """
    model = python_model(tmp_path, predict, f"{ON_DEVICE}\nself.kept = []")
    settings = config("INT64", examples=[{"inputs": {"x": 1}}, {"inputs": {"x": 2}}])
    gpu_stack.register("leaky", model, settings, True)
    for x in range(1001, 1031):
        assert results_of(gpu_stack.predict("leaky", {"x": x})) == [x]
    assert "GPU memory keeps growing" in gpu_stack.worker.log


def test_real_lack_of_memory_halves_the_batch(gpu_stack, tmp_path):
    predict = """
        each = self.torch.cuda.get_device_properties(self.device).total_memory // 12
        self.torch.empty(len(x) * each, dtype=self.torch.uint8, device=self.device)
        self.torch.cuda.empty_cache()
        return {"y": x}
    """
    gpu_stack.register("hungry", python_model(tmp_path, predict, ON_DEVICE), config("INT64"), True)
    reply = gpu_stack.predict("hungry", *({"x": n} for n in range(64)))
    assert results_of(reply) == list(range(64))
    assert "ran out of memory" in gpu_stack.worker.log


def test_real_device_assert_replaces_the_process(gpu_stack, tmp_path):
    predict = """
        table = self.torch.arange(10, device=self.device)
        return {"y": table[self.torch.from_numpy(x).to(self.device)].cpu().numpy()}
    """
    settings = config("INT64", examples=[{"inputs": {"x": 1}}, {"inputs": {"x": 2}}])
    gpu_stack.register("lookup", python_model(tmp_path, predict, ON_DEVICE), settings, True)
    request = {"items": [{"inputs": {"x": x}} for x in (1, 13, 2)], "timeout_ms": 300_000}
    reply = gpu_stack.http.post("/api/v1/models/lookup/predict", json=request, timeout=310)
    assert results_of(reply) == [1, "worker_crashed", 2]
    assert results_of(gpu_stack.predict("lookup", {"x": 3})) == [3]
