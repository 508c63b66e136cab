"""What each special case gains: the server beside a copy of its source that lacks the case.

The product has no switch for any of them. A case that gains under 10% should be deleted.
"""

import shutil
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import BenchmarkFailed, rounds, stacks, workloads
from benchmarks.growth import add_copies, cell_in_turn
from benchmarks.markdown import spread, table
from benchmarks.regression import cell
from benchmarks.report import Report, Target, benchmark, several
from benchmarks.servers import batchline
from benchmarks.workloads import Prepared

_PACKAGES = ("batchline", "inference", "registry", "workers")


class Edit(NamedTuple):
    """Replaces a text that a source file holds exactly once."""

    file: str
    old: str
    new: str


class Case(NamedTuple):
    """A special case, with the edit that takes it out and the workload that it is for.

    Both sides get the edits in `beneath`, which take out what would hide the case.
    """

    title: str
    edit: Edit
    workload: str
    route: str = "v2"
    beneath: tuple[Edit, ...] = ()
    # How many copies of `tiny` are called in turn, if several.
    models: int = 1
    # The version's `max_items`, if not its default.
    max_items: int | None = None


_NO_COALESCING = Edit(
    "inference/http/fastpath/header_cache.py", "_JOINERS.get(route.pattern)", "None"
)
_PLAIN_PIPELINE = """
        pipeline = redis.asyncio.Redis(connection_pool=self._pool).pipeline(transaction=False)
        for command in [*_loading(self._scripts), *commands]:
            pipeline.execute_command(*command)
        self._scripts = ()
        return (await pipeline.execute())[-len(commands) :]
"""
CASES = {
    "merging": Case(
        "Merging below `submit`, with coalescing off",
        Edit("batchline/store/queue/merging.py", "if not (s.blobs or s.ids)", "if 0"),
        "tiny",
        "drf",
        (_NO_COALESCING,),
    ),
    "coalescing": Case("Coalescing", _NO_COALESCING, "tiny"),
    "coalescing-drf": Case("Coalescing", _NO_COALESCING, "tiny", "drf"),
    "waiting": Case(
        "A group's wait while two are in flight",
        Edit("inference/http/fastpath/coalescing.py", "_IN_FLIGHT = 2", "_IN_FLIGHT = 10**6"),
        "tiny",
    ),
    "parser": Case(
        "The fast path's parser, with coalescing off",
        Edit(
            "batchline/launch/web.py",
            "fastpath.parser:FastPathProtocol",
            "uvicorn_protocol:GeneralProtocol",
        ),
        "tiny",
        beneath=(_NO_COALESCING,),
    ),
    "pipelined": Case(
        "The web process's own reading of Redis's replies",
        Edit(
            "batchline/store/pipelined.py",
            "\n        try:\n            if self._replies is None",
            f"{_PLAIN_PIPELINE}        try:\n            if self._replies is None",
        ),
        "rows",
    ),
    "body-reader": Case(
        "Reading a large body into its final buffer, not through uvicorn",
        Edit(
            "inference/http/fastpath/parser.py",
            "(missing > 0 and self._admit",
            "(0 < missing <= _BODY_READER_BYTES and self._admit",
        ),
        "image",
    ),
    "shared-memory": Case(
        "Shared memory for large tensors",
        Edit("batchline/store/queue/shared_blobs.py", "_MAX_BLOBS = 256", "_MAX_BLOBS = 0"),
        "image",
    ),
    "quick-items": Case(
        "Claims and entries of several batches",
        Edit("workers/scheduling/batch_sizing.py", "_MAX_BATCHES = 16", "_MAX_BATCHES = 0"),
        "rows",
        max_items=64,
    ),
    "inline": Case(
        "A brief turn in the engine's thread",
        Edit("workers/scheduling/engine.py", "if not (may_run_here and brief):", "if True:"),
        "tiny",
        models=100,
    ),
    "settle-with-claim": Case(
        "Settling with the next claim",
        Edit(
            "workers/scheduling/engine.py",
            "self._idle = not (work.backlog",
            "self._own.settle()\n        self._idle = False and (work.backlog",
        ),
        "tiny",
        models=100,
    ),
}


def edited(edits: Sequence[Edit], folder: Path) -> Path:
    """Copy the source into a new folder, and make the edits there."""
    for package in _PACKAGES:
        shutil.copytree(stacks.ROOT / package, folder / package)
    for file, old, new in edits:
        text = (folder / file).read_text()
        if text.count(old) != 1:
            raise BenchmarkFailed(f"{file} holds {old!r} {text.count(old)} times, not once")
        (folder / file).write_text(text.replace(old, new))
    return folder


def measure(
    case: Case, each: Prepared, folder: Path, count: int, seconds: float
) -> list[list[float]]:
    """Return each round's items a second with the case, and without it."""
    with ExitStack() as running:
        pair = []
        for name, edits in (("with", case.beneath), ("without", (*case.beneath, case.edit))):
            source = edited(edits, folder / name)
            stack = running.enter_context(stacks.up(source / "run", PYTHONPATH=source))
            batching = {"batching": {"max_items": case.max_items}} if case.max_items else {}
            stack.register(each.name, each.model, batchline.config(each) | batching)
            if case.models == 1:
                pair.append(cell(stack, source, each, case.route))
                continue
            names, connections = add_copies(stack, each, case.models), each.workload.connections
            pair.append(cell_in_turn(stack, case.route, each, max(connections), names))
            pair[-1].run(0.5)
        rounds.measure(pair, count, seconds)
    return [[one.items_per_second for one in made.result.rounds] for made in pair]


@benchmark("special_cases")
@several(list(CASES), "--only", "names")
@click.option("--rounds", "count", type=click.IntRange(1), default=10)
@click.option(
    "--seconds", type=click.FloatRange(0.1), default=0.4, help="Of load, a side and round."
)
def command(names: list[str], count: int, seconds: float) -> Report:
    """Measure items a second with and without each special case."""
    rows, targets = [], []
    with stacks.scratch() as folder:
        for name in names:
            case = CASES[name]
            (folder / name).mkdir()
            each = workloads.prepare(case.workload, folder / name)
            kept, removed = measure(case, each, folder / name, count, seconds)
            gain = statistics.median(a / b for a, b in zip(kept, removed, strict=True))
            route = batchline.ROWS[case.route].removeprefix("batchline, ")
            where = f"`{each.name}` x{max(each.workload.connections)}, {route}"
            where += f", {case.models} models in turn" if case.models > 1 else ""
            where += f", `max_items: {case.max_items}`" if case.max_items else ""
            rows.append((case.title, where, spread(kept), spread(removed)))
            targets.append(Target(f"{case.title}, {where}: with ÷ without", gain, "at least", 1.1))
    head = ("special case", "workload", "with, items/s", "without")
    return Report([table(head, rows)], targets)


if __name__ == "__main__":
    command()
