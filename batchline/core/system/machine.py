"""Says how many cores and how much memory this process may use, within a container's limits.

Model processes import this, so it needs only the standard library.
"""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_THIS_PROCESS = Path("/proc/self")


def usable_cores(process: Path = _THIS_PROCESS) -> int:
    """Count the cores that this process can keep busy, by its affinity and its CPU quota.

    A quota is rounded down, but not to 0: the kernel stalls every thread of a group that passes it.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _limits(process, "cpu", _quota_v1, _quota_v2).values()
    return max(1, math.floor(min([cores or 1, *quotas])))


def usable_memory(process: Path = _THIS_PROCESS) -> int:
    """Return the machine's bytes of memory, or the limit of this process's cgroup if lower."""
    return min(memory_limits(process).values(), default=_physical_memory())


def memory_limits(process: Path = _THIS_PROCESS) -> dict[Path, int]:
    """Return the limits below the machine's memory that bind this process, by cgroup folder."""
    readers = (_number_in(name) for name in ("memory.limit_in_bytes", "memory.high", "memory.max"))
    limits = _limits(process, "memory", *readers)
    return {group: int(limit) for group, limit in limits.items() if limit < _physical_memory()}


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _quota_v1(group: Path) -> float:
    return _number_in("cpu.cfs_quota_us")(group) / _number_in("cpu.cfs_period_us")(group)


def _quota_v2(group: Path) -> float:
    quota, period = (group / "cpu.max").read_text().split()
    return int(quota) / int(period)


def _number_in(name: str) -> Callable[[Path], int]:
    return lambda group: int((group / name).read_text())


def _limits(process: Path, controller: str, *readers: Callable[[Path], float]) -> dict[Path, float]:
    """Return each cgroup's lowest limit. No limit is a missing file, `max` or -1."""
    found: dict[Path, float] = {}
    for group in _groups(process, controller):
        for read in readers:
            with suppress(OSError, ValueError):
                if (limit := read(group)) > 0:
                    found[group] = min(limit, found.get(group, limit))
    return found


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of the process's cgroup and of its ancestors, whose limits bind it too."""
    try:
        memberships = os.fsdecode((process / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((process / "mountinfo").read_bytes()).split("\n")
    except OSError:
        return
    # By the type of file system. Version 2 has one hierarchy, which names no controllers.
    paths = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in filter(None, mounts):
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container's mount often shows only the part of the hierarchy under `root`.
        root, folder = map(_unescape, mount.split(" ")[3:5])
        if paths[kind].is_relative_to(root):
            below = paths[kind].relative_to(root)
            if ".." not in below.parts:
                yield from (Path(folder, group) for group in (below, *below.parents))


def _unescape(text: str) -> str:
    """Undo the octal escapes in which mountinfo writes spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)
