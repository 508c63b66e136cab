"""`wide` in an environment of its own and in the worker's, and the builds of equal environments."""

import statistics
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import BenchmarkFailed, rounds, stacks, usage, workloads, wrk
from benchmarks.environments import ONNX_RUNTIME
from benchmarks.markdown import number, spread, table
from benchmarks.report import Report, Target
from benchmarks.rounds import Cell
from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared
from tests.support.stack import Stack

_CONNECTIONS = 64
# The worker's releases of all that runs the model, and one requirement that the worker cannot meet.
_REQUIREMENTS = [ONNX_RUNTIME, f"numpy=={version('numpy')}", f"packaging<{version('packaging')}"]


def measure(folder: Path, count: int, seconds: float) -> Report:
    environments = folder.resolve() / "environments"
    with stacks.up(folder, "--workers", 1, BATCHLINE_ENVIRONMENTS=environments) as stack:
        plain = workloads.prepare("wide", folder)
        own = replace(plain, name="wide-own")
        config = batchline.config(own) | {"environment": {"requirements": _REQUIREMENTS}}

        def register_own() -> tuple[float, int]:
            """Return the seconds until the next version is live, and the builds that it caused."""
            before, started = _builds(environments), time.monotonic()
            stack.register(own.name, own.model, config, trust_code=True, alias="live")
            return time.monotonic() - started, len(_builds(environments) - before)

        def cell(each: Prepared) -> Cell:
            server = Server(batchline.routes(stack, each), [stack.up.pid])
            route = server.routes[0]
            wrk.check(route, each)
            made = rounds.served(server, route, each, _CONNECTIONS, Tuning())
            library = _library_in_use(stack, made)
            if library.is_relative_to(environments) != (each is own):
                raise BenchmarkFailed(f"{each.name} ran on {library}")
            return made

        stack.register(plain.name, plain.model, batchline.config(plain))
        first = register_own()
        if not first[1]:
            raise BenchmarkFailed(f"the first version built nothing in {environments}")
        cells = {"the worker's": cell(plain), "its own": cell(own)}
        rounds.measure(list(cells.values()), count, seconds)
        second = register_own()
        cell(own)
    speeds = [
        (name, spread(each.result.figures), spread([one.cpu_us for one in each.result.rounds]))
        for name, each in cells.items()
    ]
    builds = [("the first", *map(number, first)), ("the second", *map(number, second))]
    pairs = zip(*(each.result.figures for each in cells.values()), strict=True)
    ratio = statistics.median(in_own / in_workers for in_workers, in_own in pairs)
    return Report(
        [
            table(("`wide`'s environment", "items/s", "CPU µs an item"), speeds),
            table(("version with that environment", "seconds to register", "builds"), builds),
        ],
        [
            Target("`wide` in its own environment ÷ in the worker's", ratio, "at least", 0.85),
            Target(
                "builds for a second version with an equal environment", second[1], "at most", 0
            ),
        ],
    )


def _builds(environments: Path) -> set[tuple[Path, int]]:
    """Return each virtual environment with the time that it was made, so that a rebuild shows."""
    return {(file, file.stat().st_mtime_ns) for file in environments.rglob("pyvenv.cfg")}


def _library_in_use(stack: Stack, cell: Cell) -> Path:
    """Warm a cell up, and return the ONNX Runtime of the process that did the most work for it."""
    before = usage.cpu_seconds([stack.up.pid])
    cell.run(1)
    after = usage.cpu_seconds([stack.up.pid])
    for pid in sorted(after, key=lambda pid: before.get(pid, 0) - after[pid]):
        for mapped in psutil.Process(pid).memory_maps():
            if "onnxruntime_pybind11_state" in mapped.path:
                return Path(mapped.path)
    raise BenchmarkFailed("no process of the server has loaded ONNX Runtime")
