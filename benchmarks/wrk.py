"""Closed-loop load from wrk, with the answers checked."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import msgspec
import numpy as np

from benchmarks import BenchmarkFailed
from benchmarks.servers import Route
from benchmarks.wires import Arrays

_TIMEOUT_SECONDS = 30


class Load(msgspec.Struct, frozen=True):
    requests: int
    seconds: float
    p50_ms: float
    p99_ms: float
    failed: int
    socket_errors: int

    @property
    def per_second(self) -> float:
        return self.requests / self.seconds


def check(route: Route, inputs: Arrays, expected: Arrays) -> None:
    """Send one request, and fail unless the reply holds the expected outputs."""
    headers, body = route.wire.encode(inputs)
    headers = headers | route.headers
    try:
        reply = httpx.post(route.url, content=body, headers=headers, timeout=120, trust_env=False)
    except httpx.HTTPError as error:
        raise BenchmarkFailed(f"{route.url}: {error!r}") from error
    if reply.status_code != 200:
        raise BenchmarkFailed(f"{route.url} answered {reply.status_code} {reply.text[:300]}")
    try:
        outputs = route.wire.decode(reply.content)
        for name, right in expected.items():
            actual = outputs[name].astype(right.dtype)
            np.testing.assert_allclose(actual, right, rtol=1e-3, atol=1e-5, strict=True)
    except (AssertionError, LookupError, ValueError) as error:
        raise BenchmarkFailed(f"{route.url} gave a wrong answer: {reply.text[:300]}") from error


def drive(route: Route, inputs: Arrays, connections: int, seconds: int) -> Load:
    """Keep one request open on each connection. Any error, of HTTP or of a socket, fails."""
    if not shutil.which("wrk"):
        raise BenchmarkFailed("wrk is not on PATH: apt install wrk, or brew install wrk")
    headers, body = route.wire.encode(inputs)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", f"--timeout={_TIMEOUT_SECONDS}s"]
    command += [f"--header={name}: {value}" for name, value in (headers | route.headers).items()]
    command += [f"--script={Path(__file__).with_suffix('.lua')}", route.url]
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        run = subprocess.run(
            [*command, "--", file.name],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds + _TIMEOUT_SECONDS,
        )
    if run.returncode:
        raise BenchmarkFailed(f"wrk failed on {route.url}: {run.stderr.strip()}")
    load = msgspec.json.decode(run.stdout.splitlines()[-1], type=Load)
    if load.failed or load.socket_errors:
        raise BenchmarkFailed(
            f"{route.url}: {load.failed} failed replies and {load.socket_errors} socket errors "
            f"beside {load.requests} requests. {run.stderr}"
        )
    return load
