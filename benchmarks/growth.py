"""Whether the time of an item stays flat as requests, connections and models multiply by ten."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import click
import numpy as np

from benchmarks import rounds as measuring
from benchmarks import stacks, workloads, wrk
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark, progress
from benchmarks.rounds import Cell
from benchmarks.servers import Route, Server, batchline
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared
from tests.support.stack import Stack

# Rounds differ by about this much on a shared machine.
_FLAT = 1.25
# With 1,000 items each, these stay within the default limit of a queue.
_LARGE_CONNECTIONS = 4
_CONNECTIONS = 64
_FEW_MODELS = 10
# Inspecting a model takes a second, so the copies of one file are given its results instead.
_COPY = """
from batchline.core.names import Ref
from django.db import transaction
from registry.models import Proof
from registry.versions import publish
from registry.versions.resolve import find_version
first = find_version(Ref("tiny", 1))
proof = Proof.objects.get(version=first)
with transaction.atomic():
    for name in {names}:
        copy = publish.add_version(name, first.artifact, first.config, False, "benchmark")
        publish.mark_ready(copy, first.config, first.inspection)
        proof.version = copy
        proof.save(force_insert=True)
"""

# What grows, then the cell before and the cell after.
Pair = tuple[str, Cell, Cell]


def _serve(
    running: ExitStack, folder: Path, tiny: Prepared, models: int
) -> tuple[Stack, list[str]]:
    stack = running.enter_context(stacks.up(folder / str(models)))
    stack.register(tiny.name, tiny.model, batchline.config(tiny))
    return stack, add_copies(stack, tiny, models)


def add_copies(stack: Stack, tiny: Prepared, models: int) -> list[str]:
    """Copy `tiny` until there are so many models, have each load, and return all their names."""
    began = time.monotonic()
    names = [f"copy{number}" for number in range(models - 1)]
    stack.python(_COPY.format(names=names))
    progress(f"{models:,} models are registered after {time.monotonic() - began:.0f} s")

    def call(name: str) -> None:
        route = batchline.routes(stack, replace(tiny, name=name))[0]
        wrk.check_one(route, stack.http, tiny.requests[0], tiny.answers[0])

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        list(pool.map(call, names))
    progress(f"{models:,} models are loaded after {time.monotonic() - began:.0f} s")
    return [tiny.name, *names]


def cell_in_turn(
    stack: Stack, row: str, each: Prepared, connections: int, names: list[str]
) -> Cell:
    """Its requests go to the named models in turn."""

    def route(name: str) -> Route:
        return next(r for r in batchline.routes(stack, replace(each, name=name)) if r.row == row)

    paths = [urlsplit(route(name).url).path for name in names]
    wrk.check(route(names[-1]), each)
    server = Server([], [stack.up.pid])
    return measuring.served(server, route(names[0]), each, connections, Tuning(), paths)


def _sized(items: int, folder: Path) -> Prepared:
    workload = replace(
        workloads.load("tiny"),
        request=lambda random: random.random((items, 4), np.float32),
        connections=(_LARGE_CONNECTIONS,),
    )
    return workloads.prepare(f"{items}-items", folder, workload)


def _pairs(running: ExitStack, folder: Path, models: int) -> Iterator[Pair]:
    tiny = workloads.prepare("tiny", folder, replace(workloads.load("tiny"), connections=(640,)))
    few, few_names = _serve(running, folder, tiny, _FEW_MODELS)
    many, many_names = _serve(running, folder, tiny, models)
    sizes = [_sized(100, folder), _sized(1000, folder)]
    for row, title in (("v2", "`/v2`"), ("drf", "DRF route")):
        small, large = (
            cell_in_turn(few, row, each, _LARGE_CONNECTIONS, ["tiny"]) for each in sizes
        )
        yield f"100 to 1,000 items a request, {title}", small, large
        small, large = (cell_in_turn(few, row, tiny, n, ["tiny"]) for n in (64, 640))
        yield f"64 to 640 connections, {title}", small, large
    what = f"{_FEW_MODELS} to {models:,} models"
    small = cell_in_turn(few, "v2", tiny, _CONNECTIONS, few_names)
    yield (
        f"{what}, {_FEW_MODELS} of them called",
        small,
        cell_in_turn(many, "v2", tiny, _CONNECTIONS, few_names),
    )
    # With more models than connections no two requests share a batch, so one connection is the
    # like-for-like load.
    small, large = (
        cell_in_turn(few, "v2", tiny, 1, few_names),
        cell_in_turn(many, "v2", tiny, 1, many_names),
    )
    yield f"{what}, all called in turn on one connection", small, large
    small = cell_in_turn(few, "v2", tiny, _CONNECTIONS, few_names)
    large = cell_in_turn(many, "v2", tiny, _CONNECTIONS, many_names)
    yield f"{what}, all called in turn on {_CONNECTIONS} connections", small, large


@benchmark("growth")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.FloatRange(0.1), default=1.5)
@click.option("--models", type=click.IntRange(_FEW_MODELS + 1), default=1000)
def command(rounds: int, seconds: float, models: int) -> Report:
    """Compare the time of an item before and after each kind of growth."""
    with stacks.scratch() as folder, ExitStack() as running:
        pairs = list(_pairs(running, folder, models))
        cells = [cell for _, *both in pairs for cell in both]
        for cell in cells:
            cell.run(seconds / 4)
        measuring.measure(cells, rounds, seconds)
    rows, targets = [], []
    for what, *both in pairs:
        before, after = ([1e6 / r.items_per_second for r in cell.result.rounds] for cell in both)
        rows.append((what, spread(before), spread(after)))
        ratio = float(np.median(after) / np.median(before))
        targets.append(Target(f"{what}: after ÷ before", ratio, "at most", _FLAT))
    return Report([table(("growth", "µs an item, before", "after"), rows)], targets)


if __name__ == "__main__":
    command()
