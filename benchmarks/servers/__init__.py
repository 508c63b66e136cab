"""The servers that are measured, a file each.

A file defines `ROWS`, the table's rows that it provides as names and titles, and
`serve(rows, workloads, folder)`, a context manager that starts what those rows need and gives a
`Server`. Code that runs inside a peer is in `benchmarks/peers/`.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, cast

from benchmarks.wires import Wire
from benchmarks.workloads import Prepared


@dataclass(frozen=True)
class Route:
    """Where a row serves a workload. Of a row's several `settings`, the best is reported."""

    row: str
    workload: str
    url: str
    wire: Wire
    headers: dict[str, str] = field(default_factory=dict)
    settings: str = ""


@dataclass(frozen=True)
class Server:
    routes: list[Route]
    pids: list[int]


class ServerFile(Protocol):
    ROWS: dict[str, str]

    def serve(
        self, rows: Sequence[str], workloads: Sequence[Prepared], folder: Path
    ) -> AbstractContextManager[Server]: ...


def files() -> dict[str, ServerFile]:
    return {
        module.name: cast(ServerFile, importlib.import_module(f"{__name__}.{module.name}"))
        for module in pkgutil.iter_modules(__path__)
    }
