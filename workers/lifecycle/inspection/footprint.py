"""Measures how much memory loading and running one version adds to a process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


class Footprint:
    """The memory, on the host and the GPU, that this process has gained since it was created."""

    def __init__(self, folder: Path, device: str) -> None:
        self._device = device
        self._files = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        self._before = self._resident()

    def measure(self) -> int:
        own, mapped = (now - then for now, then in zip(self._resident(), self._before, strict=True))
        # Mapped pages beyond the version's files are its framework's code, which versions share.
        return max(own + min(mapped, self._files), 1)

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        """Do not count what is loaded meanwhile, such as the library's own copy of the model."""
        own, mapped = self._resident()
        yield
        own_now, mapped_now = self._resident()
        self._before = self._before[0] + own_now - own, self._before[1] + mapped_now - mapped

    def _resident(self) -> tuple[int, int]:
        """Return the process's own bytes, GPU included, and the bytes mapped from files."""
        memory = psutil.Process().memory_info()
        mapped = getattr(memory, "shared", 0)
        own = memory.rss - mapped
        if self._device != "cpu" and (torch := sys.modules.get("torch")):
            own += torch.cuda.memory_reserved(self._device)
        return own, mapped
