"""What a pipeline costs: a chain of three `tiny` models beside one call of one."""

import json
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import rounds as measuring
from benchmarks import stacks, workloads, wrk
from benchmarks.graphs import save_mlp
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark
from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from tests.support.stack import Stack

_ROUTES = {"drf": "DRF route", "v2": "`/v2`"}
# `tiny` takes 4 numbers and gives 3, so the later steps start from 3.
_WIDTHS = {"first": (4, 16, 3), "second": (3, 16, 3), "third": (3, 16, 3)}
_SPEC = {
    "steps": [
        {"name": "first"},
        {"name": "second", "inputs": ["first"], "tensorMap": {"first.outputs.y": "x"}},
        {"name": "third", "inputs": ["second"], "tensorMap": {"second.outputs.y": "x"}},
    ],
    "output": {"steps": ["third"]},
}
_CONNECTIONS = (1, 64)


def _register(stack: Stack, folder: Path) -> list[workloads.Prepared]:
    """The requests and their right answers, for the first model alone and for the chain."""
    tiny = workloads.prepare("tiny", folder)
    values = tiny.requests
    for name, widths in _WIDTHS.items():
        model = folder / f"{name}.onnx"
        save_mlp(model, widths)
        stack.register(name, model, batchline.config(tiny))
        values = workloads.answers(model, values)
    manifest = folder / "pipeline.yaml"
    manifest.write_text(json.dumps({"kind": "Pipeline", "spec": _SPEC}))
    stack.register("chain", manifest)
    return [replace(tiny, name="first"), replace(tiny, name="chain", answers=values)]


@benchmark("pipelines")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.IntRange(1), default=3)
def command(rounds: int, seconds: int) -> Report:
    """Compare a chain of three steps with one call."""
    with stacks.scratch() as folder, stacks.up(folder / "server") as stack:
        prepared = _register(stack, folder)
        server, cells = Server([], [stack.up.pid]), {}
        for each in prepared:
            for route in batchline.routes(stack, each):
                wrk.check(route, each)
                for n in _CONNECTIONS:
                    cell = measuring.served(server, route, each, n, Tuning())
                    cell.run(0.5)
                    cells[route.row, n, each.name] = cell
        measuring.measure([cells[key] for key in sorted(cells)], rounds, seconds)
    results = {key: cell.result for key, cell in cells.items()}
    head = ("route", "one call, ms", "chain, ms", "one call x64, /s", "chain x64, /s")
    rows = [
        (title, *(spread(results[row, n, e.name].figures) for n in _CONNECTIONS for e in prepared))
        for row, title in _ROUTES.items()
    ]
    targets = [
        Target(
            f"median latency, chain ÷ one call, {title}",
            results[row, 1, "chain"].figure / results[row, 1, "first"].figure,
            "at most",
            3,
        )
        for row, title in _ROUTES.items()
    ]
    return Report([table(head, rows)], targets)


if __name__ == "__main__":
    command()
