"""Many large calls at once: how many succeed, what another model notices, and the web's memory."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import click
import grpc
import numpy as np
import orjson
import uvloop
from orjson import OPT_SERIALIZE_NUMPY

from batchline.codecs.oip.schema import SCHEMA, SERVICE
from batchline.core.data.tensors import Array
from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import number, table
from benchmarks.proof.callers import session
from benchmarks.report import Report, Target, benchmark, progress
from tests.support import models
from tests.support.processes import free_port
from tests.support.stack import Stack
from tests.support.wire import v2_grpc

_PAUSE_SECONDS = 0.01
# A digit, a point, two digits and a comma.
_JSON_BYTES_A_NUMBER = 5

# A call's reply, or None if it was told to try again.
Send = Callable[[], Awaitable[bytes | None]]


class _Wire(NamedTuple):
    bytes_a_number: int
    write: Callable[[Array], bytes]
    read: Callable[[bytes], Any]
    label: str = ""


def _npz(x: Array) -> bytes:
    np.savez(file := io.BytesIO(), x=x)
    return file.getvalue()


_WIRES = {
    "npz": _Wire(4, _npz, lambda reply: np.load(io.BytesIO(reply))["y"][0], "tensor/npz"),
    "json": _Wire(
        _JSON_BYTES_A_NUMBER,
        lambda x: orjson.dumps({"items": [{"inputs": {"x": x[0]}}]}, None, OPT_SERIALIZE_NUMPY),
        lambda reply: orjson.loads(reply)["results"][0]["outputs"]["y"],
        "application/json",
    ),
    "grpc": _Wire(
        4,
        lambda x: v2_grpc({"x": x}, model_name="double").SerializeToString(),
        lambda reply: np.frombuffer(
            SCHEMA.ModelInferResponse.FromString(reply).raw_output_contents[0], np.float32
        ),
    ),
}


async def _post(stack: Stack, body: bytes, label: str) -> bytes | None:
    url = f"{stack.url}/api/v1/models/double/predict"
    headers = {"Content-Type": label, "Accept": label}
    async with (
        session(stack.key) as http,
        http.post(url, data=io.BytesIO(body), headers=headers) as response,
    ):
        content = await response.read()
    if response.status not in (200, 503):
        raise BenchmarkFailed(f"a large call got {response.status} {content[:300]!r}")
    return content if response.status == 200 else None


async def _call_grpc(stack: Stack, body: bytes, port: int) -> bytes | None:
    # Without a pool of its own, a channel would share its connection with the others.
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", -1),
    ]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        infer: Any = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        try:
            return bytes(await infer(body, metadata=[("authorization", f"Bearer {stack.key}")]))
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise BenchmarkFailed(f"a large call got {error}") from None
            return None


async def _at_once(send: Send, calls: int) -> list[bytes]:
    return list(filter(None, await asyncio.gather(*(send() for _ in range(calls)))))


async def _small(http: aiohttp.ClientSession, stack: Stack) -> tuple[bool, float]:
    """Whether the other model answered rightly, and in how many milliseconds."""
    start, body = time.monotonic(), b'{"items": [{"inputs": {"x": 2}}]}'
    async with http.post(f"{stack.url}/api/v1/models/other/predict", data=body) as response:
        reply = orjson.loads(await response.read())
    right = response.status == 200 and reply["results"][0]["outputs"] == {"y": 6}
    return right, (time.monotonic() - start) * 1000


async def _burst(
    stack: Stack, send: Send, calls: int
) -> tuple[list[bytes], list[tuple[bool, float]]]:
    """The large calls have a loop of their own, so that sending them delays no small call."""
    large = asyncio.create_task(asyncio.to_thread(uvloop.run, _at_once(send, calls)))
    small = []
    async with session(stack.key) as http:
        while not large.done():
            small.append(await _small(http, stack))
            await asyncio.sleep(_PAUSE_SECONDS)
    return await large, small


def _peak_mb(pid: int) -> float:
    """The most that the process has ever had resident, as Linux records it."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


@benchmark("large_calls")
@click.option("--calls", type=click.IntRange(1), default=48, help="Sent at once.")
@click.option("--mib", type=click.IntRange(1, 63), default=40, help="The size of each.")
@click.option("--wire", "names", type=click.Choice(list(_WIRES)), multiple=True, default=[*_WIRES])
def command(calls: int, mib: int, names: tuple[str, ...]) -> Report:
    """Send a burst of large calls to one model in each format, and small ones to another."""
    rows, succeeded, missed = [], [], 0
    with stacks.scratch() as folder, closing(Stack(folder)) as stack:
        stack.migrate()
        stack.start_redis()
        web = stack.start_web("--grpc-port", port := free_port())
        stack.start_worker()
        stack.register("double", models.scale_onnx(folder / "double", shape=[-1]))
        stack.register("other", models.scale_onnx(folder / "other", 3))
        stack.predict("other", {"x": 2}).raise_for_status()
        stack.predict("double", {"x": [2]}).raise_for_status()
        at_rest = _peak_mb(web.pid)
        for name in names:
            wire = _WIRES[name]
            shape = 1, mib * 2**20 // wire.bytes_a_number
            x = np.random.default_rng(0).choice(np.array([0.25, 1.75, 3.25], np.float32), shape)
            send = (
                partial(_post, label=wire.label) if wire.label else partial(_call_grpc, port=port)
            )
            replies, small = uvloop.run(_burst(stack, partial(send, stack, wire.write(x)), calls))
            if not all(np.array_equal(wire.read(reply), 2 * x[0]) for reply in replies):
                raise BenchmarkFailed(f"a large call in {name} got a wrong answer")
            answered, peak = sum(right for right, _ in small), _peak_mb(web.pid)
            succeeded.append(len(replies))
            missed += len(small) - answered
            counts = len(replies), calls - len(replies), f"{answered} of {len(small)}"
            rows.append([name, *map(str, counts), number(max(ms for _, ms in small)), number(peak)])
            progress(", ".join(rows[-1]))
    head = [
        "format",
        "succeeded",
        "refused",
        "other model answered",
        "slowest, ms",
        "peak so far, MB",
    ]
    return Report(
        [
            f"{calls} calls of {mib} MiB at once. The web process began at {at_rest:.0f} MB.",
            table(head, rows),
        ],
        [
            Target("large calls that succeed, in the worst burst", min(succeeded), "at least", 1),
            Target("calls that the other model does not answer", missed, "at most", 0),
            Target("the web process's peak memory", peak / 1000, "under", 1, " GB"),
        ],
    )


if __name__ == "__main__":
    command()
