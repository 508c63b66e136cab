"""Runs an optimization in a process of its own, and keeps it within its time and memory."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil
from django.conf import settings
from django.db.models import QuerySet

from batchline.core.formatting import amount
from registry.models import Optimization
from registry.versions import optimizations
from registry.versions.uploads import scratch
from workers.memory.eviction import Memory
from workers.memory.gpu import gpu_of
from workers.memory.host import own_bytes

# Live traffic comes first, but an optimization that starved would only reach its time limit.
_NICENESS = 5
_LOOK_SECONDS = 0.5
_TIDYING_SECONDS = 10


def supervise(
    row: Optimization, device: str, fits: Callable[[Memory], bool], keep_going: Callable[[], bool]
) -> None:
    """Carry out an optimization whose lease this worker holds.

    `fits` says whether the worker can spare so much memory. When `keep_going` returns False, the
    optimization is left for another worker to begin again.
    """
    if (number := optimizations.begin_attempt(row)) is None:
        return
    attempt = optimizations.attempt_of(row.pk, number)
    delete_leftovers()
    folder = scratch() / _folder_name(row.uid, number)
    folder.mkdir(mode=0o700)
    command = [sys.executable, "-P", "-m", "workers.optimization", str(row.pk), str(number), device]
    try:
        with subprocess.Popen(
            ["nice", "-n", str(_NICENESS), *command, str(folder)],
            # It ends itself when this pipe closes.
            stdin=subprocess.PIPE,
            env=os.environ | {"TMPDIR": str(folder)},
            start_new_session=True,
        ) as process:
            try:
                failure = _watch(process, attempt, device, fits, keep_going)
                _let_tidy(process, row)
            finally:
                # The models' processes that it started end with it.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if failure:
        optimizations.end(attempt, Optimization.Status.FAILED, failure)


def delete_leftovers() -> None:
    """Delete the folders of attempts that have ended, which a power cut may leave behind."""
    folders = list(scratch().glob(_folder_name("*", "*")))
    running = Optimization.objects.filter(status=Optimization.Status.RUNNING)
    in_use = {_folder_name(*each) for each in running.values_list("uid", "attempts")}
    for folder in folders:
        if folder.name not in in_use:
            shutil.rmtree(folder, ignore_errors=True)


def _folder_name(uid: str, attempt: object) -> str:
    return f"optimization-{uid}-{attempt}"


def _watch(
    process: subprocess.Popen[bytes],
    attempt: QuerySet[Optimization],
    device: str,
    fits: Callable[[Memory], bool],
    keep_going: Callable[[], bool],
) -> str:
    """Wait for as long as the process may run. Return why the attempt failed, if it is not over."""
    seconds = settings.BATCHLINE_OPTIMIZE_TIMEOUT_SECONDS
    deadline = monotonic() + seconds
    lowered: set[int] = set()
    while keep_going() and attempt.exists():
        if process.poll() is not None:
            return f"its process ended with status {process.returncode}; see the worker's log"
        if monotonic() > deadline:
            return f"it took over {seconds} s; raise BATCHLINE_OPTIMIZE_TIMEOUT_SECONDS"
        pids = _with_descendants(process.pid)
        lowered |= set(filter(_lower_priority, pids - lowered))
        if not fits(held := _held_by(pids, device)):
            sizes = [f"{amount(size / 2**20)} MiB" for size in held if size]
            return (
                f"it had taken {' and, on the GPU, '.join(sizes)}, more than the worker's memory "
                "budget leaves beside the models in use; raise the budget, or try when it is idle"
            )
        with suppress(subprocess.TimeoutExpired):
            process.wait(_LOOK_SECONDS)
    return ""


def _let_tidy(process: subprocess.Popen[bytes], row: Optimization) -> None:
    """Wait for a process that has ended its row: it deletes the data only after that commit."""
    ended = (Optimization.Status.DONE, Optimization.Status.FAILED)
    if Optimization.objects.filter(pk=row.pk, status__in=ended).exists():
        with suppress(subprocess.TimeoutExpired):
            process.wait(_TIDYING_SECONDS)


def _with_descendants(pid: int) -> set[int]:
    try:
        return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    except psutil.Error:
        return {pid}


def _lower_priority(pid: int) -> bool:
    """Make a process the first that Linux kills for memory, and its session a nice one.

    Outside a container, Linux shares the cores between sessions, whatever their processes'
    niceness. It takes only ten such changes a second, so return False to be called again.
    """
    try:
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
        with Path(f"/proc/{pid}/autogroup").open("r+") as group:
            group.write(str(_NICENESS))
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _held_by(pids: set[int], device: str) -> Memory:
    use = gpu.read() if (gpu := gpu_of(device)) else None
    return Memory(sum(map(own_bytes, pids)), sum(use.by_pid.get(p, 0) for p in pids) if use else 0)
