"""ResNet-50 and MiniLM, served on one GPU, against a bare loop on it. Needs no network."""

import asyncio
import itertools
import statistics
import time
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np
import orjson

from batchline.core.data.tensors import Array, datatype_of
from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import spread, table
from benchmarks.proof.callers import session, share
from benchmarks.report import Report, benchmark, must_and_aim, progress
from tests.support.stack import Stack
from workers.execution.devices import resolve_devices
from workers.memory.gpu import gpu_of

_MODELS = ("ResNet-50", "MiniLM")
_LENGTH = "Inference-Header-Content-Length"
_ERRORS = {"fp32": 0.01, "fp16": 0.02, "bf16": 0.1}


def bare_loop(model: Any, inputs: Any, device: str, seconds: float) -> tuple[float, Array]:
    """Items a second, from pinned memory to the device and back; and the last outputs."""
    torch = import_module("torch")
    inputs = inputs if device == "cpu" else inputs.pin_memory()
    done, began = 0, time.perf_counter()
    with torch.inference_mode():
        while not done or time.perf_counter() - began < seconds:
            outputs = model(inputs.to(device, non_blocking=True)).cpu()
            done += len(inputs)
    return done / (time.perf_counter() - began), outputs.float().numpy()


async def served(
    stack: Stack, ref: str, inputs: Array, callers: int, seconds: float
) -> tuple[float, list[Array]]:
    """Items a second for callers of one batch each, as binary tensors; and every reply."""
    tensor = {"name": "x", "datatype": datatype_of(inputs), "shape": inputs.shape}
    head = orjson.dumps(
        {
            "inputs": [tensor | {"parameters": {"binary_data_size": inputs.nbytes}}],
            "parameters": {"binary_data_output": True},
        }
    )
    body, replies = head + inputs.tobytes(), []
    headers = {_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
    async with session(stack.key) as http:

        async def send(_: int) -> None:
            url = f"{stack.url}/v2/models/{ref}/infer"
            async with http.post(url, data=body, headers=headers) as response:
                reply = await response.read()
            if response.status != 200:
                raise BenchmarkFailed(f"a request failed: {reply[:300]!r}")
            outputs = np.frombuffer(reply[int(response.headers[_LENGTH]) :], np.float32)
            replies.append(outputs.reshape(len(inputs), -1))

        began = time.perf_counter()
        work = itertools.takewhile(
            lambda _: time.perf_counter() - began < seconds, itertools.count()
        )
        await share(work, callers, send)
    return len(replies) * len(inputs) / (time.perf_counter() - began), replies


def used_bytes(device: str) -> int:
    """The device's memory that is in use, as a worker reads it. 0 on a CPU."""
    use = (gpu := gpu_of(device)) and gpu.read()
    return use.used if use else 0


def register(stack: Stack, name: str, model: Any, inputs: Any, precision: str) -> str:
    torch = import_module("torch")
    file = Path(stack.folder, f"{name}.pt2")
    shapes = ({0: torch.export.Dim("batch", max=4096)},)
    torch.export.save(torch.export.export(model, (inputs[:2],), dynamic_shapes=shapes), file)
    config = {
        "runtime_options": {"precision": precision},
        "batching": {"max_items": len(inputs), "max_queued_bytes": 2**30},
    }
    return str(stack.register(name.lower(), file, config, trust_code=True))


@benchmark("gpu")
@click.option("--device", default="cuda:0", help="cpu only tries the benchmark's own code.")
@click.option("--precision", type=click.Choice(list(_ERRORS)), default="fp16")
@click.option("--batch", type=click.IntRange(2, 4096), default=64)
@click.option("--callers", type=click.IntRange(1), default=12)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.IntRange(1), default=10)
def command(
    device: str, precision: str, batch: int, callers: int, rounds: int, seconds: int
) -> Report:
    """Compare two exported models, served, with a bare loop at the same batch size."""
    if not find_spec("torch") or (device != "cpu" and device not in resolve_devices("auto")):
        click.echo(f"Skipped: this needs PyTorch and the device {device}.")
        raise SystemExit(0)
    torch, seeded = import_module("torch"), import_module("benchmarks.gpu_models").seeded
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    rows, targets = [], []
    with stacks.scratch() as folder, closing(Stack(folder)) as stack:
        stack.start_redis()
        stack.migrate()
        stack.start("worker", "--device", device)
        stack.start_web()
        stack.wait_ready()
        for name in _MODELS:
            model, inputs = seeded(name, batch)
            before = used_bytes(device)
            ref = register(stack, name, model, inputs, precision)
            loaded = f"{(used_bytes(device) - before) / 2**20:.0f}"
            model.to(device, dtype)
            bare, ours = [], []
            # The first round warms both sides, and is not counted.
            for turn, length in enumerate([1, *[seconds] * rounds]):
                rate, expected = bare_loop(model, inputs, device, length)
                bare.append(rate)
                rate, replies = asyncio.run(served(stack, ref, inputs.numpy(), callers, length))
                ours.append(rate)
                allowed = _ERRORS[precision] * np.abs(expected).max()
                if not all(np.abs(reply - expected).max() <= allowed for reply in replies):
                    raise BenchmarkFailed(f"served {name} gave other outputs than the bare loop")
                progress(f"round {turn}: {name}: bare {bare[-1]:.0f}, served {rate:.0f} items/s")
            rows.append((name, spread(bare[1:]), spread(ours[1:]), loaded))
            ratio = statistics.median(ours[1:]) / statistics.median(bare[1:])
            targets += must_and_aim(f"{name}: served ÷ bare loop", ratio, "at least", 0.85, 0.95)
    where = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    blocks = [
        f"On {where}, in {precision}, with batches of {batch} from {callers} callers:",
        table(("model", "bare loop, items/s", "served, items/s", "loaded, GPU MiB"), rows),
    ]
    return Report(blocks, targets if device != "cpu" else [])


if __name__ == "__main__":
    command()
