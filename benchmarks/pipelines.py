"""What a pipeline costs: a chain of three `tiny` models beside one call of one."""

import json
from dataclasses import replace
from pathlib import Path

import click
import onnxruntime

from benchmarks import rounds as measuring
from benchmarks import stacks, workloads
from benchmarks.graphs import save_mlp
from benchmarks.report import Report, Target, benchmark, spread, table
from benchmarks.servers import Route, Server
from benchmarks.servers.batchline import CONFIG
from benchmarks.wires import NATIVE, V2
from tests.support.stack import Stack

_ROUTES = {
    "DRF route": ("/api/v1/models/{}/predict", NATIVE),
    "`/v2`": ("/v2/models/{}/infer", V2),
}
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


def _register(stack: Stack, folder: Path) -> dict[str, workloads.Prepared]:
    """The request and its right answer, for the first model alone and for the chain."""
    tiny = workloads.prepare("tiny", folder)
    values = tiny.inputs["x"]
    for name, widths in _WIDTHS.items():
        model = folder / f"{name}.onnx"
        save_mlp(model, widths)
        stack.register(name, model, CONFIG)
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        [values] = session.run(["y"], {"x": values})
    manifest = folder / "pipeline.yaml"
    manifest.write_text(json.dumps({"kind": "Pipeline", "spec": _SPEC}))
    stack.register("chain", manifest)
    return {"first": tiny, "chain": replace(tiny, name="chain", expected={"y": values})}


@benchmark("pipelines")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.IntRange(1), default=3)
def command(rounds: int, seconds: int) -> Report:
    """Compare a chain of three steps with one call."""
    with stacks.scratch() as folder, stacks.up(folder / "server") as stack:
        prepared = _register(stack, folder)
        server, headers = Server([], [stack.up.pid]), {"Authorization": f"Bearer {stack.key}"}
        cells = {
            (row, connections, model): measuring.Cell(
                server,
                Route(row, model, stack.url + path.format(model), wire, headers),
                each,
                connections,
            )
            for row, (path, wire) in _ROUTES.items()
            for connections in _CONNECTIONS
            for model, each in prepared.items()
        }
        measuring.measure(list(cells.values()), rounds, seconds)
    head = ("route", "one call, ms", "chain, ms", "one call x64, /s", "chain x64, /s")
    rows = [
        (row, *(spread(cells[row, n, model].figures) for n in _CONNECTIONS for model in prepared))
        for row in _ROUTES
    ]
    targets = [
        Target(
            f"median latency, chain ÷ one call, {row}",
            cells[row, 1, "chain"].figure / cells[row, 1, "first"].figure,
            "at most",
            3,
        )
        for row in _ROUTES
    ]
    return Report([table(head, rows)], targets)


if __name__ == "__main__":
    command()
