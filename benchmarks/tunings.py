"""The settings that a peer is tried with, and how they reach its process."""

import json
from dataclasses import asdict, dataclass

from batchline.core.system.machine import usable_cores
from benchmarks.workloads import Prepared

# Long enough for a batch to fill, which under load it does well before this.
_HEAVY_WAIT_MS = 10


@dataclass(frozen=True)
class Tuning:
    """`batch` counts requests, and 1 is batching off. None leaves all to the server."""

    batch: int | None = None
    wait_ms: int | None = None
    processes: int = 1

    @property
    def batching(self) -> bool:
        return self.batch is not None and self.batch > 1

    def __str__(self) -> str:
        parts = [
            "batching off" * (self.batch == 1),
            f"batches of {self.batch}" * self.batching,
            f"{self.wait_ms} ms" * (self.wait_ms is not None),
            f"{self.processes} processes" * (self.processes > 1),
        ]
        return ", ".join(filter(None, parts))


def batchings(each: Prepared, shortest_wait_ms: int | None) -> list[Tuning]:
    """Batching off and on. The wait is None for a peer that chooses its own."""
    fixed = each.workload.heavy and shortest_wait_ms is not None
    wait_ms = _HEAVY_WAIT_MS if fixed else shortest_wait_ms
    return [Tuning(1), *(Tuning(batch, wait_ms) for batch in each.workload.batches)]


def on_every_core(each: Prepared, tunings: list[Tuning]) -> list[Tuning]:
    """With a process a core, unless that would give a heavy model more threads than elsewhere."""
    count = 1 if each.workload.heavy else usable_cores()
    return [Tuning(one.batch, one.wait_ms, count) for one in tunings]


def on_one_and_every_core(each: Prepared, tunings: list[Tuning]) -> list[Tuning]:
    """For a peer whose front end already keeps a second core busy."""
    return list(dict.fromkeys(tunings + on_every_core(each, tunings)))


def variables(each: Prepared, tuning: Tuning, port: int) -> dict[str, str]:
    """What `benchmarks.peers.model` reads."""
    x, workload = each.requests[0], each.workload
    model = {
        "path": str(each.model),
        "dtype": x.dtype.name,
        "shape": x.shape[1:],
        "items": each.items,
        "binary": workload.binary,
        "heavy": workload.heavy,
        "threads": workload.threads or usable_cores(),
        "port": port,
    }
    return {"PEER": json.dumps(model | asdict(tuning))}
