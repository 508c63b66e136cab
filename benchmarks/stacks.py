"""Starting what is measured, on the test suite's processes, which never outlive their starter."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import httpx

from benchmarks.report import progress
from tests.support.processes import Process
from tests.support.stack import Stack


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


@contextmanager
def peer(command: Sequence[object], log: Path, **variables: str) -> Iterator[Process]:
    """Another server's process, which can import `benchmarks.peers`."""
    variables["PYTHONPATH"] = str(Path(__file__).parents[1])
    process = Process(command, log, env=os.environ | variables, cwd=log.parent)
    try:
        yield process
    finally:
        process.kill()


def status_of(url: str) -> int | None:
    """None if nothing answers."""
    try:
        return httpx.get(url, trust_env=False).status_code
    except httpx.TransportError:
        return None
