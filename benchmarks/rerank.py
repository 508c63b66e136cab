"""Scores the same pairs with a cross-encoder on each side, in interleaved rounds."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module

import click
import numpy as np

from batchline import Client
from benchmarks import BenchmarkFailed, stacks
from benchmarks.embeddings import infinity
from benchmarks.embeddings.callers import CALLERS, Endpoint, Pass, interleaved, rerank_endpoint
from benchmarks.embeddings.infinity import RERANKER
from benchmarks.embeddings.texts import pairs
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark, progress, several
from benchmarks.wires import Array
from tests.support.stack import Stack

_PLAIN, _OPTIMIZED = "batchline", "batchline, optimized"
_GIVEN_REQUESTS = 4
_TRIED_REQUESTS = 12


@benchmark("rerank")
@several(["plain", "optimized", "infinity"], "--only", "sides")
@several(["optimum", "torch"], "--engines", "engines")
@click.option("--requests", type=click.IntRange(CALLERS, 256), default=40)
@click.option("--per-request", type=click.IntRange(1, 100), default=5, help="Documents in each.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def command(
    sides: list[str], engines: list[str], requests: int, per_request: int, rounds: int
) -> Report:
    """Rerank documents of mixed length with a MiniLM cross-encoder on the CPU, all in FP32."""
    try:
        library = import_module("sentence_transformers")
    except ModuleNotFoundError as error:
        raise BenchmarkFailed(f"needs {error.name}; run it with .venv-heavy/bin/python") from error
    # `optimize` judges by pairs of its own, which are not among the measured ones.
    every = pairs(requests + _GIVEN_REQUESTS, per_request)
    measured, given = every[: requests * per_request], every[requests * per_request :]
    logits = library.CrossEncoder(RERANKER.repository, device="cpu").predict(measured, batch_size=4)

    def timed(endpoint: Endpoint, count: int = requests) -> Pass:
        asked, began = measured[: count * per_request], time.perf_counter()
        scores = endpoint.ask(asked, per_request)
        return _compared(scores, logits[: len(asked)], time.perf_counter() - began)

    def trial(endpoint: Endpoint) -> Pass:
        timed(endpoint, 1)
        return timed(endpoint, _TRIED_REQUESTS)

    served: dict[str, Endpoint] = {}
    blocks = []
    with stacks.scratch() as folder, ExitStack() as running:
        if {"plain", "optimized"} & set(sides):
            stack = running.enter_context(stacks.up(folder, CUDA_VISIBLE_DEVICES=""))
            ref = stack.register("reranker", f"hf:{RERANKER.repository}")
            endpoint_of = partial(rerank_endpoint, f"{stack.url}/v1/rerank", key=stack.key)
            if "optimized" in sides and (faster := _optimized(stack, ref, given)):
                served[_OPTIMIZED] = endpoint_of(faster)
            if "plain" in sides or not served:
                served[_PLAIN] = endpoint_of(ref)
            for endpoint in served.values():
                timed(endpoint, 4)
        if "infinity" in sides:
            contest = infinity.fastest(RERANKER, engines, folder, trial)
            best, endpoint, trials = running.enter_context(contest)
            served[f"{infinity.TITLE}, {best}"] = endpoint
            tried = {str(setting): [one] for setting, one in trials.items()}
            blocks.append(_table(f"Infinity's trial, on {_TRIED_REQUESTS} requests", tried))
        passes = interleaved({row: partial(timed, to) for row, to in served.items()}, rounds)
    heading = f"A MiniLM cross-encoder, {CALLERS} callers, {per_request} documents a request"
    return Report([_table(heading, passes), *blocks], list(targets(passes)))


def _optimized(stack: Stack, ref: str, given: Sequence[tuple[str, str]]) -> str | None:
    """The version that `optimize` makes with no loss allowed, or None if nothing was faster."""
    began, rows = time.monotonic(), [{"query": query, "text": text} for query, text in given]
    with Client(stack.url, stack.manage_key) as client:
        result = client.optimize(ref, data=rows)
    if result["error"]:
        raise BenchmarkFailed(f"optimizing {ref} failed: {result['error']}")
    progress(f"Optimized {ref} in {time.monotonic() - began:.0f} s: {result['report']['summary']}")
    return f"{result['model']}@{result['version']}" if result["version"] else None


def _compared(scores: Array, logits: Array, seconds: float) -> Pass:
    """Servers give a sigmoid, which hides errors in large logits, so it is undone first."""
    theirs = np.log(scores) - np.log1p(-scores)
    return Pass(len(scores) / seconds, float(np.abs(theirs - logits).max()))


def _largest(passes: Sequence[Pass]) -> float:
    return max(one.largest_difference for one in passes)


def _table(heading: str, passes: dict[str, list[Pass]]) -> str:
    rows = [
        (row, spread([one.per_second for one in each]), f"{_largest(each):.1e}")
        for row, each in passes.items()
    ]
    return table((heading, "documents/s", "largest difference from `CrossEncoder.predict`"), rows)


def targets(passes: dict[str, list[Pass]]) -> Iterator[Target]:
    """The faster of batchline's sides must match Infinity, and each must give the right scores."""
    rate = {row: statistics.median(one.per_second for one in each) for row, each in passes.items()}
    ours = [row for row in (_OPTIMIZED, _PLAIN) if row in rate]
    for peer in rate.keys() - set(ours):
        for row in ours:
            best = row == max(ours, key=rate.__getitem__)
            yield Target(f"{row} ÷ Infinity", rate[row] / rate[peer], "at least", 1, required=best)
    for row in ours:
        millionths = 1e6 * _largest(passes[row])
        yield Target(f"{row}: largest difference, in millionths", millionths, "at most", 100)


if __name__ == "__main__":
    command()
