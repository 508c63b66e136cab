"""Measures how much of the host's memory a version takes in the process that inspects it."""

import mmap
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Footprint:
    """The memory that this process has gained since the footprint was created.

    `overhead_bytes` is what it held before: its interpreter and framework.
    """

    def __init__(self, folder: Path) -> None:
        self._files = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        self._before = _resident()
        self.overhead_bytes = self._before[0]

    def measure(self) -> int:
        own, mapped = (now - then for now, then in zip(_resident(), self._before, strict=True))
        # Mapped pages beyond the version's files are its framework's code, which versions share.
        return max(own + min(mapped, self._files), 1)

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        """Do not count what is loaded meanwhile, such as the library's own copy of the model."""
        own, mapped = _resident()
        yield
        own_now, mapped_now = _resident()
        self._before = self._before[0] + own_now - own, self._before[1] + mapped_now - mapped


def _resident() -> tuple[int, int]:
    """Return the process's own bytes, and the bytes mapped from files."""
    try:
        resident, mapped = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    except FileNotFoundError:
        # macOS tells only the peak, in bytes.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    return (resident - mapped) * mmap.PAGESIZE, mapped * mmap.PAGESIZE
