"""Items with known answers, sent while every kind of process is killed at random."""

import itertools
import time
from collections import Counter, deque
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random

import click
import uvloop

from benchmarks import BenchmarkFailed, stacks
from benchmarks.proof import known, pipeline
from benchmarks.proof.callers import Callers, session, share
from benchmarks.proof.cluster import KINDS, Cluster
from benchmarks.proof.ledger import Ledger
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import Stack

_CALLERS = 48
# Long enough that a worker is nearly always in the middle of a batch.
_PAUSE_MS = 25
_CONCURRENCY = 3
# A look for a victim reads all the machine's processes, and no caller runs meanwhile.
_LOOK_AGAIN_SECONDS = 0.5
_VICTIM_SECONDS = 120
# The largest spans three batches, so that it can be half done when a process dies.
_SIZES = (1, 1, 1, 1, 2, 3, 5, 8, 20, 150)


@dataclass(frozen=True)
class Outcome:
    ledger: Ledger
    kills: Counter[str]
    retries: Counter[str]
    fewest_waiting_items: int
    seconds: float


def run(folder: Path, items: int, kills: int, seed: int) -> Outcome:
    """The seed fixes the requests, the kinds of kill and their places. Timing still varies."""
    with closing(Stack(folder)) as stack:
        cluster = Cluster(stack)
        known.register(stack, _PAUSE_MS, concurrency=_CONCURRENCY)
        pipeline.register(stack)
        return uvloop.run(_run(cluster, stack.key, items, kills, Random(seed)))


def _kinds(kills: int) -> list[str]:
    return list(itertools.islice(itertools.cycle(KINDS), kills))


async def _run(cluster: Cluster, key: str, items: int, kills: int, random: Random) -> Outcome:
    sizes = iter(lambda: random.choice(_SIZES), None)
    work = [(each, random.random() < 0.5) for each in known.numbered(sizes, items)]
    # A kill waits for a victim that is in service, and the traffic goes on until it has one.
    spare = [(each, True) for each in known.numbered(itertools.repeat(8), 100_000, skip=items)]
    kinds = _kinds(kills)
    random.shuffle(kinds)
    # Kills are placed by items sent and not by time, so each falls amid traffic on any machine.
    places = sorted(random.randrange(items // 10, items * 8 // 10) for _ in kinds)
    plan = deque(zip(places, kinds, strict=True))
    done: Counter[str] = Counter()
    waiting: list[int] = []
    stored: list[tuple[range, str]] = []
    began = time.monotonic()

    async with session(key) as http:
        callers = Callers(http, cluster.urls, pipeline.for_a_third)

        # The times at which the next kill found no victim.
        misses: list[float] = []

        def try_to_kill(kind: str) -> None:
            if misses and time.monotonic() < misses[-1] + _LOOK_AGAIN_SECONDS:
                return
            if not cluster.kill(kind, callers.busy_runners(), random):
                misses.append(time.monotonic())
                if misses[-1] - misses[0] > _VICTIM_SECONDS:
                    raise BenchmarkFailed(f"no {kind} was in service for {_VICTIM_SECONDS} s")
                return
            misses.clear()
            plan.popleft()
            done[kind] += 1
            waiting.append(callers.waiting_items)
            progress(f"{time.strftime('%X')} {callers.ledger.sent:,} items sent: killed {kind}")

        async def send(piece: tuple[range, bool]) -> None:
            if plan and plan[0][0] <= callers.ledger.sent and callers.waiting_items:
                try_to_kill(plan[0][1])
            request, waits = piece
            if waits:
                await callers.predict(request)
            elif request_id := await callers.request(request):
                stored.append((request, request_id))

        async def read_again(piece: tuple[range, str]) -> None:
            await callers.submit(piece[0])
            await callers.fetch(*piece)

        await share(
            itertools.chain(work, itertools.takewhile(lambda _: plan, spare)), _CALLERS, send
        )
        if ended := await cluster.whole():
            raise BenchmarkFailed(f"ended without being killed: {', '.join(ended)}")
        # A result that was overwritten, or forgotten in a later kill, shows only now.
        await share(stored, _CALLERS, read_again)
    seconds = time.monotonic() - began
    return Outcome(callers.ledger, done, callers.retries, min(waiting, default=0), seconds)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items())) or "none"


@benchmark("chaos")
@click.option("--items", type=click.IntRange(1000), default=100_000)
@click.option("--kills", type=click.IntRange(0), default=35)
@click.option("--seed", default=1)
def command(items: int, kills: int, seed: int) -> Report:
    """Count the items lost, doubled or crossed while processes are killed."""
    with stacks.scratch() as folder:
        outcome = run(folder, items, kills, seed)
        ledger = outcome.ledger
        text = (
            f"Seed {seed}, {outcome.seconds:.0f} s: {ledger}. Kills ({_listed(outcome.kills)}) "
            f"each fell while callers waited for {outcome.fewest_waiting_items} items or more. "
            f"Calls tried again: {_listed(outcome.retries)}."
        )
        targets = [
            *(
                Target(f"kills: {kind}", outcome.kills[kind], "at least", planned)
                for kind, planned in Counter(_kinds(kills)).items()
            ),
            Target("items lost", len(ledger.lost), "at most", 0),
            Target("items answered twice differently", len(ledger.doubled), "at most", 0),
            Target("items crossed", len(ledger.crossed), "at most", 0),
        ]
        if not ledger.clean:
            faults = {"lost": ledger.lost, "doubled": ledger.doubled, "crossed": ledger.crossed}
            firsts = {name: sorted(items)[:5] for name, items in faults.items() if items}
            raise BenchmarkFailed(f"{Report([text], targets)}\n\nThe first: {firsts}")
    return Report([text], targets)


if __name__ == "__main__":
    command()
