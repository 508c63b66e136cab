"""Closed-loop load from wrk, with the answers checked."""

import functools
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import msgspec
import numpy as np

from benchmarks import BenchmarkFailed
from benchmarks.servers import Route
from benchmarks.wires import Array, Wire
from benchmarks.workloads import Prepared

PATIENCE_SECONDS = 30


class Load(msgspec.Struct, frozen=True):
    requests: int
    seconds: float
    p50_ms: float
    p99_ms: float
    failed: int = 0
    socket_errors: int = 0

    @property
    def per_second(self) -> float:
        return self.requests / self.seconds


def check(route: Route, each: Prepared) -> None:
    """Send requests at once, so that they can share a batch. Each must get its own answer."""
    with httpx.Client(timeout=120, trust_env=False) as http, ThreadPoolExecutor() as pool:
        send = functools.partial(check_one, route, http)
        list(pool.map(send, each.requests[: each.workload.checked], each.answers))


def check_one(route: Route, http: httpx.Client, x: Array, answer: Array) -> None:
    headers, body = route.wire.encode(x)
    try:
        reply = http.post(route.url, content=body, headers=headers | route.headers)
    except httpx.HTTPError as error:
        raise BenchmarkFailed(f"{route.url}: {error!r}") from error
    if reply.status_code != 200:
        raise BenchmarkFailed(f"{route.url} answered {reply.status_code} {reply.text[:300]}")
    _expect(route, reply.content, [answer])


def drive(
    route: Route, each: Prepared, connections: int, seconds: float, paths: Sequence[str] = ()
) -> Load:
    """Keep one request open on each connection, to the route's path or to `paths` in turn.

    Any error, of HTTP or of a socket, fails. So does the 1st, 2nd, 4th, 8th... reply if it is the
    answer to no request; wrk does not say which request a reply belongs to.
    """
    if not shutil.which("wrk"):
        raise BenchmarkFailed("wrk is not on PATH: apt install wrk")
    headers, bodies = _encode(route.wire, each)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds + PATIENCE_SECONDS:.0f}s"]
    command += [f"--header={name}: {value}" for name, value in (headers | route.headers).items()]
    command += [f"--timeout={PATIENCE_SECONDS}s", f"--script={Path(__file__).with_suffix('.lua')}"]
    command += [route.url, "--", *map(str, (bodies, len(each.requests), connections, seconds))]
    run = subprocess.run([*command, *(paths or [urlsplit(route.url).path])], capture_output=True)
    complaint, lines = run.stderr.decode(errors="replace").strip(), run.stdout.splitlines()
    if run.returncode:
        raise BenchmarkFailed(f"wrk failed on {route.url}: {complaint}")
    load = msgspec.json.decode(lines[-1], type=Load)
    if load.failed or load.socket_errors:
        raise BenchmarkFailed(
            f"{route.url}: {load.failed} failed replies and {load.socket_errors} socket errors "
            f"beside {load.requests} requests. {complaint}"
        )
    if not load.seconds:
        raise BenchmarkFailed(f"{route.url} left a request unanswered for {PATIENCE_SECONDS} s")
    for line in lines:
        if line.startswith(b"reply "):
            _expect(route, line.removeprefix(b"reply "), each.answers)
    return load


@functools.cache
def _encode(wire: Wire, each: Prepared) -> tuple[dict[str, str], Path]:
    """The headers, which all the requests share, and a folder with their bodies."""
    folder = Path(tempfile.mkdtemp(prefix="bodies-", dir=each.model.parent))
    for index, x in enumerate(each.requests):
        headers, body = wire.encode(x)
        (folder / str(index)).write_bytes(body)
    return headers, folder


def _expect(route: Route, body: bytes, answers: Sequence[Array]) -> None:
    wrong = BenchmarkFailed(f"{route.url} gave a wrong answer: {body[:300]!r}")
    try:
        y = route.wire.decode(body).astype(np.float32)
    except (LookupError, TypeError, ValueError) as error:
        raise wrong from error
    if not any(
        y.shape == right.shape and np.abs(y - right).max() <= 1e-4 * np.abs(right).max()
        for right in answers
    ):
        raise wrong
