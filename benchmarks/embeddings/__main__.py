"""Embeds the same texts on each side, in interleaved rounds."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path

import click
import orjson

from batchline import Client
from benchmarks import BenchmarkFailed, stacks
from benchmarks.embeddings import infinity
from benchmarks.embeddings.callers import CALLERS, Endpoint, Pass, interleaved, timed
from benchmarks.embeddings.infinity import EMBEDDER
from benchmarks.embeddings.texts import texts
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark, must_and_aim, several
from tests.support.stack import Stack

_DIRECT = "sentence-transformers, the whole list in one call"
_PLAIN, _OPTIMIZED = "batchline", "batchline, optimized with `--allow-loss`"
# `optimize` judges by texts of its own, which are not among the measured ones.
_GIVEN = 64
_TRIED = 96
_EXACT = 1e-5


@benchmark("embeddings")
@several(["plain", "optimized", "infinity"], "--only", "sides")
@several(list(infinity.ENGINES), "--engines", "engines")
@click.option("--texts", "count", type=click.IntRange(CALLERS, 512), default=384)
@click.option("--per-request", type=click.IntRange(1), default=1, help="Texts in a request.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def command(
    sides: list[str], engines: list[str], count: int, per_request: int, rounds: int
) -> Report:
    """Embed texts of mixed length with MiniLM on the CPU, served and directly."""
    try:
        library = import_module("sentence_transformers")
    except ModuleNotFoundError as error:
        raise BenchmarkFailed(f"needs {error.name}; run it with .venv-heavy/bin/python") from error
    model = library.SentenceTransformer(EMBEDDER.repository, device="cpu")
    given, measured = (every := texts(_GIVEN + count))[:_GIVEN], every[_GIVEN:]
    expected = model.encode(measured)

    def trial(endpoint: Endpoint) -> Pass:
        endpoint.ask(measured[:8], per_request)
        embed = partial(endpoint.ask, measured[:_TRIED], per_request)
        return timed(endpoint.url, embed, expected[:_TRIED])

    served: dict[str, Endpoint] = {}
    blocks = []
    with stacks.scratch() as folder, ExitStack() as running:
        if {"plain", "optimized"} & set(sides):
            stack = running.enter_context(stacks.up(folder, CUDA_VISIBLE_DEVICES=""))
            ref = stack.register("minilm", f"hf:{EMBEDDER.repository}")
            if "optimized" in sides:
                served[_OPTIMIZED] = _endpoint(stack, _optimize(stack, ref, given))
            if "plain" in sides:
                served[_PLAIN] = _endpoint(stack, ref)
            for endpoint in served.values():
                trial(endpoint)
        if "infinity" in sides:
            contest = infinity.fastest(EMBEDDER, engines, folder, trial)
            best, endpoint, trials = running.enter_context(contest)
            served[f"{infinity.TITLE}, {best}"] = endpoint
            tried = {str(setting): [one] for setting, one in trials.items()}
            blocks.append(_table(f"Infinity's trial, on {min(_TRIED, count)} texts", tried))
        embedders = {row: partial(to.ask, measured, per_request) for row, to in served.items()}
        embedders[_DIRECT] = partial(model.encode, measured)
        runs = {row: partial(timed, row, embed, expected) for row, embed in embedders.items()}
        passes = interleaved(runs, rounds)
    if any(one.largest_difference > _EXACT for one in passes.get(_PLAIN, ())):
        raise BenchmarkFailed(f"{_PLAIN} gave other vectors than the library")
    heading = f"MiniLM, {CALLERS} callers, {per_request} text{'s' * (per_request > 1)} a request"
    return Report([_table(heading, passes), *blocks], list(targets(passes)))


def _endpoint(stack: Stack, ref: str) -> Endpoint:
    return Endpoint(
        f"{stack.url}/api/v1/models/{ref}/predict",
        lambda part: {"items": [{"inputs": {"text": text}} for text in part]},
        lambda reply: [result["outputs"]["embedding"] for result in reply["results"]],
        stack.key,
    )


def _optimize(stack: Stack, ref: str, given: Sequence[str]) -> str:
    data = Path(stack.folder, "texts.jsonl")
    data.write_bytes(b"".join(orjson.dumps({"text": text}) + b"\n" for text in given))
    with Client(stack.url, stack.manage_key) as client:
        return stacks.optimized(client, ref, data=data, allow_loss=True)


def _cosine(passes: Sequence[Pass]) -> float:
    return statistics.mean(one.mean_cosine for one in passes)


def _table(heading: str, passes: dict[str, list[Pass]]) -> str:
    rows = [
        (row, spread([one.per_second for one in each]), f"{_cosine(each):.4f}")
        for row, each in passes.items()
    ]
    return table((heading, "texts/s", "mean cosine to the library's"), rows)


def targets(passes: dict[str, list[Pass]]) -> Iterator[Target]:
    """Those whose two sides were measured."""
    rate = {row: statistics.median(one.per_second for one in each) for row, each in passes.items()}
    peer = next((row for row in rate if row.startswith(infinity.TITLE)), "")
    for what, ours, other, must, aim in (
        ("optimized ÷ plain", _OPTIMIZED, _PLAIN, 1.2, 2),
        ("optimized ÷ Infinity", _OPTIMIZED, peer, None, 1),
        ("plain ÷ the library", _PLAIN, _DIRECT, 0.85, None),
    ):
        if {ours, other} <= rate.keys():
            yield from must_and_aim(what, rate[ours] / rate[other], "at least", must, aim)
    if _OPTIMIZED in passes:
        yield Target("optimized: mean cosine", _cosine(passes[_OPTIMIZED]), "at least", 0.99)


if __name__ == "__main__":
    command()
