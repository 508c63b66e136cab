"""The servers that are measured, a file each.

A file defines `ROWS`, the table's rows that it provides as names and titles; `tunings(workload)`,
the settings worth trying; and `serve(workload, tuning, folder)`, a context manager that starts one
server with that one model. Code that runs inside a peer is in `benchmarks/peers/`.
"""

import importlib
import pkgutil
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Protocol, cast

from benchmarks.tunings import Tuning
from benchmarks.wires import Wire
from benchmarks.workloads import Prepared


@dataclass(frozen=True)
class Route:
    """Where a row of the table is served."""

    row: str
    url: str
    wire: Wire
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Server:
    """One that `polls` takes CPU time while idle, so it is paused while others are measured."""

    routes: list[Route]
    pids: list[int]
    polls: bool = False


class ServerFile(Protocol):
    ROWS: dict[str, str]

    def tunings(self, each: Prepared) -> list[Tuning]: ...

    def serve(
        self, each: Prepared, tuning: Tuning, folder: Path
    ) -> AbstractContextManager[Server]: ...


def files(package: ModuleType = sys.modules[__name__]) -> dict[str, ServerFile]:
    """Those of this package, or of another like it."""
    return {
        module.name: cast(ServerFile, importlib.import_module(f"{package.__name__}.{module.name}"))
        for module in pkgutil.iter_modules(package.__path__)
    }
