"""Starting what is measured, on the test suite's processes, which never outlive their starter."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import psutil

from batchline import Client
from benchmarks import BenchmarkFailed
from benchmarks.report import progress
from tests.support.processes import Process
from tests.support.stack import Stack

ROOT = Path(__file__).parents[1]


@contextmanager
def scratch(keep: bool = False) -> Iterator[Path]:
    """A folder for homes and logs. After a failure it stays, for the logs' sake."""
    folder = Path(tempfile.mkdtemp(prefix="benchmark-"))
    try:
        yield folder
    except Exception:
        keep = True
        raise
    finally:
        if keep:
            progress(f"The servers' logs are in {folder}")
        else:
            shutil.rmtree(folder)


@contextmanager
def up(folder: Path, *options: object, **variables: object) -> Iterator[Stack]:
    """`batchline up` in a new home, ready."""
    with closing(Stack(folder, **variables)) as stack:
        stack.start_up(*options)
        yield stack


def optimized(client: Client, ref: str, **options: Any) -> str:
    """Run `optimize`, and return the version that it makes."""
    began, result = time.monotonic(), client.optimize(ref, **options)
    outcome = result["error"] or result["report"]["summary"]
    if not result["version"]:
        raise BenchmarkFailed(f"optimizing {ref} made no version: {outcome}")
    progress(f"Optimized {ref} in {time.monotonic() - began:.0f} s: {outcome}")
    return f"{result['model']}@{result['version']}"


@contextmanager
def peer(
    command: Sequence[object], log: Path, variables: dict[str, str], ready_url: str = ""
) -> Iterator[Process]:
    """Another server's process, which can import `benchmarks.peers`. It gets 200 at `ready_url`."""
    # Its temporary files go with the run's. Without cached bytecode it would start slowly.
    ours = {"PYTHONPATH": str(ROOT), "TMPDIR": str(log.parent), "PYTHONDONTWRITEBYTECODE": ""}
    ours |= {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    process = Process(command, log, env=os.environ | ours | variables, cwd=log.parent)
    try:
        if ready_url:
            process.wait_until(lambda: status_of(ready_url) == 200, "it is ready")
        yield process
    finally:
        # BentoML's workers leave the process group.
        children = process.children() if process.alive else []
        process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def status_of(url: str) -> int | None:
    """None if nothing answers."""
    try:
        return _http().get(url).status_code
    except httpx.TransportError:
        return None


@cache
def _http() -> httpx.Client:
    """Making a client takes more CPU time than a server that is starting can spare."""
    return httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
