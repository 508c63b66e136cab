"""Keeps account of the memory that a worker's instances hold, and finds those that leak."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from batchline.core.versions import Version
from workers.execution.instance import Instance
from workers.memory.budget import Budget
from workers.memory.eviction import Memory, total
from workers.memory.gpu import GpuUse, gpu_of
from workers.memory.host import own_bytes
from workers.memory.leaks import Growth, LeakHistory, Room
from workers.supervision.shared_state import MemoryUse

logger = logging.getLogger(__name__)

# An interpreter with a large framework, for a version that has yet to be measured with them.
_OVERHEAD_BYTES = 256 * 2**20
# The least time between two readings of a process, on a CPU and on a GPU.
_READ_SECONDS = 0.02
_GPU_READ_SECONDS = 0.1
_SHARE_OUT_SECONDS = 30
# Loads leave this part of each memory free, whatever the budget, but no more than these bytes.
_SPARE, _MAX_SPARE_BYTES = 0.05, 2**30
_KIND_NAMES = ("memory", "GPU memory")


@dataclass
class _Account:
    """One instance's memory. It is charged what was expected of it, or what it holds if more."""

    expected: Memory = field(default_factory=Memory)
    held: Memory = field(default_factory=Memory)
    # One for each kind of memory. Empty in the worker's process, and once it is found to leak.
    growths: tuple[Growth, ...] = ()
    read_at: float = 0.0

    @property
    def charge(self) -> Memory:
        return Memory(*map(max, self.expected, self.held))


class Ledger:
    """The memory of a worker's instances, from their load until they end. Any thread may call it.

    As of the last `refresh`, `available` is what instances could hold in all, beside other
    programs, and `limit` is the lower of that and the budget.
    """

    available: Memory
    limit: Memory

    def __init__(self, worker: str, device: str, report: MemoryUse) -> None:
        self._gpu = gpu = gpu_of(device)
        self._budget = Budget(worker, gpu)
        self._report = report
        self._read_seconds = _GPU_READ_SECONDS if gpu else _READ_SECONDS
        self._lock = threading.RLock()
        self._accounts: dict[Instance, _Account] = {}
        # By uid: what a version's last process held once loaded, how large its KV cache may grow,
        # and how its processes have leaked.
        self._loaded_with: dict[str, Memory] = {}
        self._cache_bytes: dict[str, int] = {}
        self._leaks: dict[tuple[str, int], LeakHistory] = defaultdict(LeakHistory)
        self._shared_out_at = time.monotonic()
        if gpu:
            report.gpu_id, report.gpu_total_bytes = gpu.uuid.encode(), gpu.total_bytes
        self.refresh()

    def expect(self, version: Version, file_bytes: int, shared: bool) -> Memory:
        """Return what a new instance should need. A `shared` one has no process of its own."""
        found = version.inspection
        if shared:
            return Memory(max(found.memory_bytes, file_bytes))
        measured = self._loaded_with.get(version.uid)
        overhead = found.overhead_bytes or (0 if measured else _OVERHEAD_BYTES)
        needed = Memory(max(found.memory_bytes, file_bytes) + overhead)
        if self._gpu:
            needed = Memory(found.memory_bytes + overhead, found.device_bytes or file_bytes)
        cache = self._cache_bytes.get(version.uid, found.cache_bytes)
        loaded = Memory(*map(max, needed, measured or needed))
        return total([loaded, Memory(0, cache) if self._gpu else Memory(cache)])

    def open(self, instance: Instance, file_bytes: int) -> None:
        """Start the account of an instance that has just loaded."""
        use = self._gpu_use()
        with self._lock:
            self._accounts[instance] = account = _Account()
            if instance.pid:
                account.growths = tuple(map(Growth, self._read(instance, account, use)))
                self._loaded_with[instance.version.uid] = account.held
            if instance.generator:
                self._cache_bytes[instance.version.uid] = instance.generator.cache_bytes
            account.expected = self.expect(instance.version, file_bytes, not instance.pid)
        generator, version = instance.generator, instance.version
        kind = 1 if self._gpu else 0
        needed, allowed = account.expected[kind], self._budget.allowed[kind]
        if generator and generator.cache_bytes and needed > allowed:
            # Prefixes would fill the cache, of which running sequences seldom use much.
            generator.over_budget = True
            logger.warning(
                "with its KV cache of %d MiB it needs %d MiB of %s, and the worker's budget is %d "
                "MiB, so it is loaded alone and caches no prefixes; raise the budget, or register "
                "it again with a lower max_cache_tokens",
                generator.cache_bytes >> 20,
                needed >> 20,
                _KIND_NAMES[kind],
                allowed >> 20,
                extra={"version": str(version), "uid": version.uid},
            )

    def close(self, instance: Instance) -> None:
        """End an instance, and then its account."""
        instance.close()
        with self._lock:
            self._accounts.pop(instance, None)

    def charge(self, instances: Iterable[Instance] | None = None) -> Memory:
        """Return what these instances are charged, or all that have not ended."""
        with self._lock:
            chosen = self._accounts if instances is None else instances
            return total(self._accounts[each].charge for each in chosen if each in self._accounts)

    def limit_beside(self, held: Memory) -> Memory:
        """Return the limit while processes that are no instances hold this much of the budget."""
        left = (allowed - taken for allowed, taken in zip(self._budget.allowed, held, strict=True))
        return Memory(*map(min, left, self.available))

    def has_others(self, instances: Iterable[Instance]) -> bool:
        """Return whether any instance but these has yet to end."""
        with self._lock:
            return bool(self._accounts.keys() - instances)

    def refresh(self, share_out: bool = False) -> None:
        """Work out the limit again, and update the figures of the worker's heartbeat."""
        budget, now = self._budget, time.monotonic()
        if share_out or now - self._shared_out_at > _SHARE_OUT_SECONDS:
            self._shared_out_at = now
            budget.share_out()
        spares = (min(int(size * _SPARE), _MAX_SPARE_BYTES) for size in budget.size)
        kinds = zip(self.charge(), budget.free(), spares, strict=True)
        self.available = Memory(*(ours + free - spare for ours, free, spare in kinds))
        self.limit = Memory(*map(min, budget.allowed, self.available))
        with self._lock:
            self._report.models_bytes = sum(each.held.host for each in self._accounts.values())
        self._report.gpu_used_bytes = use.used if (use := self._gpu_use()) else -1

    def leaking(self, instances: Iterable[Instance]) -> list[Instance]:
        """Measure instances that are between batches, and return those that must be replaced."""
        now, due = time.monotonic(), []
        for instance in instances:
            account = self._accounts.get(instance)
            if account and account.growths and now - account.read_at >= self._read_seconds:
                account.read_at = now
                due.append((instance, account))
        if not due:
            return []
        use = self._gpu_use()
        with self._lock:
            return [each for each, account in due if self._must_replace(each, account, use)]

    def _must_replace(self, instance: Instance, account: _Account, use: GpuUse | None) -> bool:
        version, budget = instance.version, self._budget
        reading = self._read(instance, account, use)
        for kind, growth in enumerate(account.growths):
            if not growth.rose_to(reading[kind]):
                continue
            held = self.charge()[kind] - account.charge[kind] + reading[kind]
            room = Room(held, budget.allowed[kind], budget.free()[kind], budget.size[kind])
            history = self._leaks[version.uid, kind]
            if history.must_replace(growth, room):
                history.record_replacement(growth)
                account.growths = ()
                logger.warning(
                    "replacing the model's process, whose %s keeps growing: from %d to %d MiB, "
                    "with a budget of %d MiB and %d MiB free",
                    _KIND_NAMES[kind],
                    *(size >> 20 for size in (growth.start, reading[kind], room.budget, room.free)),
                    extra={"version": str(version), "uid": version.uid},
                )
                return True
        return False

    def _read(self, instance: Instance, account: _Account, use: GpuUse | None) -> Memory:
        """Record what a process is known to hold, and return what it may hold.

        They differ where NVML lists none of the worker's processes. Any of them may then hold all
        the use of the GPU that the other accounts do not explain.
        """
        assert instance.pid
        pid = instance.server_pid or instance.pid
        host = sum(map(own_bytes, {instance.pid, pid}))
        account.held = Memory(host, use.by_pid.get(pid, 0) if use else 0)
        if use is None or any((i.server_pid or i.pid) in use.by_pid for i in self._accounts):
            return account.held
        others = self.charge().device - account.charge.device
        return Memory(account.held.host, use.held_by(pid, others))

    def _gpu_use(self) -> GpuUse | None:
        return self._gpu.read() if self._gpu else None
