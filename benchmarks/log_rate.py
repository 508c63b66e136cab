"""Items a second with every request in the prediction log, beside the same model without a log."""

import statistics
import time
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import BenchmarkFailed, rounds, stacks, workloads, wrk
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark, several
from benchmarks.rounds import Round
from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from tests.support.stack import Stack

_NEEDED = {"wide": 0.95, "tiny": 0.8}
# Rows are written this long after their calls. So long a load comes before each turn with the log,
# and as long a pause after it: a turn then pays for as many rows as it adds, and for no others.
_LAG_SECONDS = 2.3


def log_status(stack: Stack) -> dict[str, int]:
    reply = stack.http.get("/api/v1/models/logged/log", headers=stack.manage_headers)
    return dict(reply.json()["versions"][0])


def answered(stack: Stack) -> int:
    lines = stack.http.get("/metrics", headers=stack.manage_headers).text.splitlines()
    own = [line for line in lines if line.startswith("batchline_items_total") and "logged" in line]
    return sum(int(float(line.split()[-1])) for line in own)


def measure(name: str, folder: Path, count: int, seconds: float) -> tuple[list[Round], list[Round]]:
    """Return the rounds without the log, and with it."""
    each = workloads.prepare(name, folder)
    with stacks.up(folder / "run") as stack:
        cells = []
        for model, config in ((name, {}), ("logged", {"log": {"percent": 100, "keep_days": 30}})):
            stack.register(model, each.model, batchline.config(each) | config)
            url = f"{stack.url}/v2/models/{model}/infer"
            route = replace(batchline.routes(stack, each)[0], row=model, url=url)
            wrk.check(route, each)
            cells.append(rounds.served(Server([route], [stack.up.pid]), route, each, 64, Tuning()))
        plain, logged = cells
        plain.run(_LAG_SECONDS)
        without, with_log = [], []
        for turn in range(count):
            plain.run(0.3)
            without.append(rounds.run(plain, seconds, f"round {turn + 1}"))
            logged.run(_LAG_SECONDS)
            with_log.append(rounds.run(logged, seconds, f"round {turn + 1}"))
            time.sleep(_LAG_SECONDS)
        until = time.monotonic() + 10
        while (status := log_status(stack))["rows"] != (items := answered(stack)):
            if time.monotonic() > until or status["dropped"]:
                raise BenchmarkFailed(f"{items} items were answered, and the log has {status}")
            time.sleep(0.5)
    return without, with_log


@benchmark("log_rate")
@several(list(_NEEDED), "--only", "names")
@click.option("--rounds", "count", type=click.IntRange(1), default=5)
@click.option("--seconds", type=click.FloatRange(2), default=2.1, help="Of load, a side and round.")
def command(names: list[str], count: int, seconds: float) -> Report:
    """Measure items a second with and without the log. It fails if the log lacks any item."""
    rows, targets = [], []
    with stacks.scratch() as folder:
        for name in names:
            (folder / name).mkdir()
            sides = measure(name, folder / name, count, seconds)
            rates = [[one.items_per_second for one in side] for side in sides]
            costs = [[one.cpu_us for one in side] for side in sides]
            rows.append((f"`{name}` x64", *map(spread, rates), *map(spread, costs)))
            ratio = statistics.median(b / a for a, b in zip(*rates, strict=True))
            targets.append(
                Target(f"`{name}`: with the log ÷ without", ratio, "at least", _NEEDED[name])
            )
    head = ("workload", "without, items/s", "with the log", "without, CPU µs an item", "with it")
    return Report([table(head, rows)], targets)


if __name__ == "__main__":
    command()
