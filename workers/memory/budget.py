"""Works out how much of the host's memory, and of its GPU's, one worker's models may hold."""

from django.conf import settings

from batchline.core.system.machine import memory_limits, usable_memory
from batchline.store.membership import WorkerReport, list_workers
from registry.redis_client import ask_each
from workers.memory import host
from workers.memory.eviction import Memory
from workers.memory.gpu import Gpu

# The rest is for Redis and the web processes, for large batches, and for inspections.
_HOST_SHARE = 0.5
_DEVICE_SHARE = 0.8


class Budget:
    """One worker's two budgets, in `allowed`, and the size of the two memories, in `size`.

    Unless a setting gives a budget, the workers that draw on one memory split the default evenly.
    They find each other by their heartbeats, so it does not matter how they were started.
    """

    def __init__(self, worker: str, gpu: Gpu | None) -> None:
        self._worker, self._gpu = worker, gpu
        self._others: dict[str, list[WorkerReport]] = {}
        self._limits = memory_limits()
        self.size = Memory(usable_memory(), gpu.total_bytes if gpu else 0)
        self.allowed = self._split(0, 0)

    def share_out(self) -> None:
        """Count the other workers again. Those of a Redis that is away count as they last did."""
        for url, workers in ask_each(list_workers).items():
            if not isinstance(workers, Exception):
                self._others[url] = [each for each in workers if each.id != self._worker]
        others = [each for workers in self._others.values() for each in workers]
        memory_id, gpu_id = host.memory_id(self._limits), self._gpu and self._gpu.uuid
        self.allowed = self._split(
            sum(each.memory_id == memory_id for each in others),
            sum(each.gpu_id == gpu_id for each in others),
        )

    def free(self) -> Memory:
        """Return what nobody uses now. A GPU that NVML cannot read counts as empty."""
        use = self._gpu and self._gpu.read()
        return Memory(host.free_bytes(self._limits), use.free if use else self.size.device)

    def _split(self, on_host: int, on_gpu: int) -> Memory:
        host_part = int(self.size.host * _HOST_SHARE / (on_host + 1))
        device_part = int(self.size.device * _DEVICE_SHARE / (on_gpu + 1))
        return Memory(
            settings.BATCHLINE_WORKER_MEMORY_BYTES or host_part,
            settings.BATCHLINE_WORKER_GPU_MEMORY_BYTES or device_part,
        )
