"""Passes a waiting caller's large tensors to a worker on the same machine, without Redis.

A shared-memory blob is a file in memory that only the web process has open, so a kill leaves
nothing behind. A worker reads it through /proc, which works on Linux, for the same user and in the
same container. Fresh pages cost more than the copy, so files are used again. Each starts with its
tensor's name, by which a reader can tell that it is still the right one.
"""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

from batchline.core.system.memory_files import HAS_MEMORY_FILES, memory_file

# Workers check this name, so it must be the same in every release.
_FILE_NAME = "batchline-loan"
# Each blob takes a file descriptor.
_MAX_BLOBS = 256
_MAX_SPARE_BYTES = 32 * 2**20
# After a worker could not read a blob, its pool's tensors go through Redis for this long.
_FALLBACK_SECONDS = 3600


class SharedBlob(NamedTuple):
    """Says where a shared-memory blob is. `size` is the tensor's, and `capacity` the file's."""

    pid: int
    descriptor: int
    size: int
    capacity: int


class SharedBlobPool:
    """Writes a web process's shared-memory blobs, and keeps some spare files for reuse."""

    def __init__(self) -> None:
        self._left = _MAX_BLOBS if HAS_MEMORY_FILES else 0
        self._spare: list[SharedBlob] = []
        self._fallback_until: dict[str, float] = {}

    def share(self, blobs: Mapping[str, memoryview], pool: str) -> dict[str, SharedBlob]:
        """Write all the blobs to shared memory, or none and return {}. Names must be random."""
        shared_blobs: dict[str, SharedBlob] = {}
        if len(blobs) <= self._left and time.monotonic() > self._fallback_until.get(pool, 0):
            try:
                for name, data in blobs.items():
                    shared_blobs[name] = shared_blob = self._take(len(data))
                    if (
                        os.pwritev(shared_blob.descriptor, [name.encode(), data], 0)
                        < len(name) + shared_blob.size
                    ):
                        raise OSError
            except OSError:
                self.end(shared_blobs)
        return shared_blobs

    def end(self, shared_blobs: dict[str, SharedBlob]) -> None:
        """Release these blobs, and empty the dict."""
        while shared_blobs:
            shared_blob = shared_blobs.popitem()[1]
            self._left += 1
            if (
                shared_blob.capacity + sum([spare.capacity for spare in self._spare])
                <= _MAX_SPARE_BYTES
            ):
                self._spare.append(shared_blob)
            else:
                os.close(shared_blob.descriptor)

    def give_up(self, pool: str) -> None:
        """Send this pool's tensors through Redis for a while, as a worker could not read one."""
        self._fallback_until[pool] = time.monotonic() + _FALLBACK_SECONDS

    def close(self) -> None:
        while self._spare:
            os.close(self._spare.pop().descriptor)

    def _take(self, size: int) -> SharedBlob:
        old = (
            self._spare.pop()
            if self._spare
            else SharedBlob(os.getpid(), memory_file(_FILE_NAME), 0, 0)
        )
        self._left -= 1
        return SharedBlob(old.pid, old.descriptor, size, max(size, old.capacity))


def read_shared_blob(name: str, shared_blob: SharedBlob) -> bytes | None:
    """Return a blob's bytes, or None if it is out of reach or its file holds another tensor."""
    path = f"/proc/{shared_blob.pid}/fd/{shared_blob.descriptor}"
    try:
        # On another machine the path may be anything, and opening some files has effects.
        if os.readlink(path) != f"/memfd:{_FILE_NAME} (deleted)":  # noqa: PTH115
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            data = os.pread(descriptor, shared_blob.size, len(name))
            # The name is overwritten first, so it is read last.
            return data if os.pread(descriptor, len(name), 0) == name.encode() else None
        finally:
            os.close(descriptor)
    except OSError:
        return None
