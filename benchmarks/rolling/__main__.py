"""Migrates the database and replaces every process with a later release's, under load."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import click
import uvloop

from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import number, table
from benchmarks.proof import known, pipeline
from benchmarks.proof.callers import session
from benchmarks.report import Report, Target, benchmark, progress
from benchmarks.rolling import releases
from benchmarks.rolling.load import GENERATOR, Load
from benchmarks.rolling.site import NGINX, Site
from tests.support import postgres
from tests.support.generation import register_letters
from tests.support.stack import Stack

_NEXT = "99.0"
_PAUSE_MS = 25


def run(folder: Path, stop_signal: signal.Signals) -> Report:
    if not (NGINX and postgres.find_initdb()):
        raise BenchmarkFailed("needs nginx and PostgreSQL (apt install nginx postgresql)")
    following = releases.compatible(folder / "next", _NEXT)
    breaking = releases.breaking(following, folder / "breaking", "100.0")
    with (
        postgres.Postgres() as database,
        closing(Stack(folder, BATCHLINE_DATABASE_URL=database.url)) as stack,
    ):
        site = Site(stack, stop_signal)
        known.register(stack, _PAUSE_MS)
        pipeline.register(stack)
        register_letters(stack, GENERATOR)
        # Nothing calls it, so only a worker that loads ahead will hold it.
        register_letters(stack, "idle")
        return uvloop.run(_measure(site, following, breaking))


async def _measure(site: Site, following: Path, breaking: Path) -> Report:
    async with session(site.stack.key) as http, asyncio.TaskGroup() as tasks:
        load = Load(http, site.stack.url)
        tasks.create_task(load.run())
        await load.busy()
        began = time.monotonic()
        targets = await _roll(site, load, following)
        seconds = time.monotonic() - began
        refusal = await asyncio.to_thread(site.migrate, breaking)
        load.stopping = True
    tallies = load.tallies
    failures = sum((tally.failures for tally in tallies.values()), Counter[str]())
    rows = [
        (kind, *map(number, (t.requests, t.items, t.failures.total(), t.wrong, t.slowest)))
        for kind, t in tallies.items()
    ]
    head = ("traffic", "requests", "items", "failed calls", "items lost or wrong", "slowest, s")
    causes = f" Calls failed with: {dict(failures)}." if failures else ""
    processes = site.status()["processes"]
    refused = refusal.returncode == 1 and f"of batchline {_NEXT}" in refusal.stderr
    targets += [
        Target("processes replaced", sum(p["release"] == _NEXT for p in processes), "at least", 4),
        Target("breaking migrations refused", refused, "at least", 1),
        Target("failed calls", failures.total(), "at most", 0),
        Target("items lost or wrong", sum(t.wrong for t in tallies.values()), "at most", 0),
    ]
    return Report([table(head, rows), f"The upgrade took {seconds:.0f} s.{causes}"], targets)


async def _roll(site: Site, load: Load, release: Path) -> list[Target]:
    """Take the steps of docs/howto/upgrade.md, each while every kind of request is open."""
    progress("migrating")
    if (migrated := await asyncio.to_thread(site.migrate, release)).returncode:
        raise BenchmarkFailed(f"could not migrate: {migrated.stderr}")
    missing = fed = 0
    for old in list(site.workers):
        progress("replacing a worker")
        missing += len(await asyncio.to_thread(site.add_worker, release))
        await load.busy()
        await asyncio.to_thread(site.stop, old)
    ports = set(site.webs)
    while ports:
        progress("replacing a web process")
        await load.busy()
        feeding = [port for port in ports if await asyncio.to_thread(site.feeds_a_job, port)]
        fed += bool(feeding)
        ports.remove(port := min(feeding or ports))
        await asyncio.to_thread(site.stop, site.webs[port])
        await asyncio.to_thread(site.start_web, port, release)
    return [
        Target("versions that a ready worker lacked", missing, "at most", 0),
        Target("web processes stopped while they fed a job", fed, "at least", 1),
    ]


@benchmark("rolling")
@click.option("--kill", is_flag=True, help="Stop processes with SIGKILL, to see the run fail.")
def command(kill: bool) -> Report:
    """Count the failed calls and lost items of a rolling upgrade."""
    with stacks.scratch() as folder:
        return run(folder, signal.SIGKILL if kill else signal.SIGTERM)


if __name__ == "__main__":
    command()
