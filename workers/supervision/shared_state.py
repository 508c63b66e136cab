"""Shares a few numbers between a worker's parent and child processes, through mapped memory.

The parent can read them while the child is stuck in native code, and after it has died.
"""

import ctypes
import mmap
import os
import tempfile
import time
from pathlib import Path

from batchline.core.system.memory_files import HAS_MEMORY_FILES, memory_file
from workers.execution.instance import Instance
from workers.scheduling.policy import MAX_SLOTS

_LOADERS = 32
# Beside the policy's, the engine has two slots of its own, and ended turns may still deliver.
_SLOTS = 2 * MAX_SLOTS + 2


class Deadline(ctypes.Structure):
    """When a load or a call of a model in the child itself must end. `at` is 0 if none runs."""

    _fields_ = [("uid", ctypes.c_char * 32), ("at", ctypes.c_double)]

    def set(self, uid: str, seconds: float) -> None:
        self.uid = uid.encode()
        self.at = time.monotonic() + seconds

    def watch(self, instance: Instance) -> None:
        """Allow one call of the model from now, unless it has a process that is timed by itself."""
        if instance.pid is None:
            version = instance.version
            self.set(version.uid, version.config.batching.run_timeout_ms / 1000)


class MemoryUse(ctypes.Structure):
    """What the child has measured, for the heartbeat. `gpu_used_bytes` is -1 if it is unknown."""

    _fields_ = [
        ("models_bytes", ctypes.c_int64),
        ("gpu_id", ctypes.c_char * 36),
        ("gpu_used_bytes", ctypes.c_int64),
        ("gpu_total_bytes", ctypes.c_int64),
    ]


class SharedState(ctypes.Structure):
    """The fields that the watchdog and its child both see. Only one of them usually writes each.

    Deadlines are times of `time.monotonic`, and 0 means none. `sent` is the number of the last
    drain task that the parent sent, and `answered` that of the last one that the child began.
    """

    _fields_ = [
        # Written by the parent.
        ("stopping", ctypes.c_bool),
        ("sent", ctypes.c_int64),
        # The `life` of the last child whose death has been dealt with.
        ("reaped", ctypes.c_int64),
        # Written by the child. `life` counts the children that have run the engine.
        ("life", ctypes.c_int64),
        ("pid", ctypes.c_int64),
        # How many of `runs` are in use.
        ("slots", ctypes.c_int64),
        ("answered", ctypes.c_int64),
        ("draining", ctypes.c_bool),
        # Set for good once the pool's versions have been loaded.
        ("ready", ctypes.c_bool),
        # The format of an entry that this release cannot read. The worker then stops.
        ("newer_entry", ctypes.c_int64),
        ("memory", MemoryUse),
        ("runs", Deadline * _SLOTS),
        ("loads", Deadline * _LOADERS),
    ]


def create_shared_state() -> tuple[SharedState, Path]:
    """Return a new state with every field 0, and the path by which a child opens it."""
    if HAS_MEMORY_FILES:
        # With no file to delete, a killed worker leaves nothing behind.
        descriptor = memory_file("batchline-shared-state")
        path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    else:
        descriptor, name = tempfile.mkstemp(prefix="batchline-shared-state-")
        path = Path(name)
    os.ftruncate(descriptor, ctypes.sizeof(SharedState))
    return open_shared_state(path), path


def open_shared_state(path: Path) -> SharedState:
    """Map the state that `create_shared_state` made at `path` into this process."""
    with path.open("r+b") as file:
        return SharedState.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(SharedState)))
