"""What a server's processes use, their children included."""

import contextlib
from collections.abc import Iterable

import psutil


def family(pids: Iterable[int]) -> list[psutil.Process]:
    parents = [psutil.Process(pid) for pid in pids]
    return [each for parent in parents for each in (parent, *parent.children(recursive=True))]


def pss_bytes(pids: Iterable[int]) -> int:
    """Proportional set size: a page that several processes share counts once in the sum."""
    total = 0
    for process in family(pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    """User and system time so far, by process id."""
    seconds = {}
    for process in family(pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process.pid] = times.user + times.system
    return seconds


def signal_all(pids: Iterable[int], number: int) -> None:
    for process in family(pids):
        process.send_signal(number)


def role(pid: int) -> str:
    """A word for what the process does, read from its command line."""
    try:
        return _role(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return "ended"


def _role(process: psutil.Process) -> str:
    words = process.cmdline()
    if process.name().startswith(("redis", "valkey")):
        return "redis"
    if any(word.endswith("processes/main.py") for word in words):
        return "model"
    for word, name in (("serve", "web"), ("worker", "worker"), ("up", "up")):
        if word in words:
            parent = process.parent()
            return f"{name} child" if parent and parent.cmdline() == words else name
    return process.name()
