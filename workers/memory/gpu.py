"""Reads how a GPU's memory is used, through NVML, which sees every framework's."""

import logging
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import pynvml

from workers.execution.devices import visible_gpus

logger = logging.getLogger(__name__)


class GpuUse(NamedTuple):
    """One reading of a GPU's memory, in bytes."""

    used: int
    free: int
    # In many containers these are the host's pids, and match no process there. Empty under WSL.
    by_pid: dict[int, int]

    def held_by(self, pid: int, others: int) -> int:
        """Return what a process holds. If NVML does not list it, that is all use above `others`."""
        return self.by_pid.get(pid, max(self.used - others, 0))


class Gpu:
    """The memory of one GPU or MIG instance. Reading it starts no CUDA context.

    It is found by its UUID, since NVML numbers devices in another order than CUDA and ignores
    CUDA_VISIBLE_DEVICES.
    """

    def __init__(self, device: str) -> None:
        self.uuid, self.total_bytes, self.name = visible_gpus()[device]
        try:
            pynvml.nvmlInit()
            self._handle = _handle_of(self.uuid)
            pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError as error:
            self._handle = None
            message = "NVML cannot read %s (%s), so models' use of it is estimated, not measured"
            logger.warning(message, device, error)

    def read(self) -> GpuUse | None:
        """Return the present use, or None if NVML cannot tell."""
        if self._handle is None:
            return None
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError:
            return None
        by_pid = {}
        with suppress(pynvml.NVMLError):
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            by_pid = {each.pid: each.usedGpuMemory for each in processes if each.usedGpuMemory}
        return GpuUse(memory.used, memory.free, by_pid)


@cache
def gpu_of(device: str) -> Gpu | None:
    """Return the GPU that `cuda:N` names, or None for `cpu`."""
    return None if device == "cpu" else Gpu(device)


def _handle_of(uuid: str) -> Any:
    """Return NVML's handle. Its names have a prefix for their kind, which CUDA does not tell."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
