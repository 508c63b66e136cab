"""Reads how the host's memory is used, within a container's limits."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

# For cgroups of version 2 and 1: the file with the use, and the prefix of the sums in memory.stat.
_ACCOUNTS = {"memory.current": "", "memory.usage_in_bytes": "total_"}


def own_bytes(pid: int, file_bytes: int = 0) -> int:
    """Return a process's resident bytes, less its libraries and the other files that it maps.

    Up to `file_bytes` of those do count, for a process that maps its model.
    """
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - max(getattr(memory, "shared", 0) - file_bytes, 0))


def free_bytes(limits: Mapping[Path, int]) -> int:
    """Return how much more can be used before the machine, or a cgroup in `limits`, runs out."""
    free = [psutil.virtual_memory().available]
    for group, limit in limits.items():
        for name, prefix in _ACCOUNTS.items():
            with suppress(OSError):
                used = int((group / name).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # The kernel drops cached files before it kills a process.
                cached = (stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                free.append(limit - used + sum(map(int, cached)))
    return max(min(free), 0)


def memory_id(limits: Mapping[Path, int]) -> str:
    """Return a name that is equal for processes that draw on the same memory.

    Those are the processes of one machine, in containers or not, unless a limit sets some apart.
    """
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        machine = socket.gethostname()
    # A cgroup's inode is the same in every container, where its path is not.
    return f"{machine}/{min(limits, key=limits.__getitem__).stat().st_ino}" if limits else machine
