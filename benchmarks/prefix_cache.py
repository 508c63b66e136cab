"""Chats that share a system prompt of 800 tokens, with the prefix cache against without.

Needs the transformers extra. Each run has a system prompt of its own, so its first request finds
nothing in the cache, and that request is timed with the rest.
"""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import click

from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import number, table
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import Stack

_SYSTEM_TOKENS, _NEW_TOKENS = 800, 8
_GOODS = ("lamp", "kettle", "chair", "clock", "rug", "mirror", "basket", "ladder")
_COLOURS = ("red", "green", "blue", "white", "black", "yellow", "grey", "brown")
_QUESTIONS = ("What does the {} cost?", "Where is the {}?", "Describe the {}.")


def workload(tokenizer: Any, count: int, seed: int) -> list[list[list[str]]]:
    """Return chats with one system prompt, a shop's catalogue, and different questions."""
    chance = random.Random(seed)
    goods = [f"{colour} {good}" for colour in _COLOURS for good in _GOODS]
    chance.shuffle(goods)
    lines = [
        f"The {good} costs {chance.randint(5, 99)} euros and is on shelf {chance.randint(1, 40)}."
        for good in goods
    ]
    text = f"You work in shop {seed}. Answer from this list.\n" + "\n".join(lines)
    system = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:_SYSTEM_TOKENS])
    questions = [_QUESTIONS[at % 3].format(goods[at % len(goods)]) for at in range(count)]
    return [[["system", system], ["user", question]] for question in questions]


class Timed(NamedTuple):
    seconds: float
    texts: list[str]
    cached_share: float


def run(stack: Stack, name: str, chats: Sequence[list[list[str]]], callers: int) -> Timed:
    parameters = {"max_new_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}

    def call(messages: list[list[str]]) -> Any:
        body = {"items": [{"inputs": {"messages": messages}}], "parameters": parameters}
        reply = stack.http.post(f"/api/v1/models/{name}/predict", json=body, timeout=600)
        if reply.status_code != 200:
            raise BenchmarkFailed(f"{name} answered {reply.status_code}: {reply.text}")
        return reply.json()["results"][0]["outputs"]

    started = time.monotonic()
    with ThreadPoolExecutor(callers) as pool:
        outputs = list(pool.map(call, chats))
    seconds = time.monotonic() - started
    cached = sum(each.get("cached_tokens", 0) for each in outputs)
    share = cached / sum(each["prompt_tokens"] for each in outputs)
    progress(f"{name}, {len(chats)} requests, {callers} at a time: {seconds:.1f} s")
    return Timed(seconds, [each["text"] for each in outputs], share)


@benchmark("prefix_cache")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--requests", type=click.IntRange(2), default=16)
@click.option("--callers", type=click.IntRange(1), multiple=True, default=(1, 16))
def command(model: str, requests: int, callers: Sequence[int]) -> Report:
    """Compare a version that has the prefix cache with one that has it off."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows, targets = [], []
    with stacks.scratch() as folder, stacks.up(folder) as stack:
        for name, on in (("cached", True), ("uncached", False)):
            stack.register(name, f"hf:{model}", {"runtime_options": {"prefix_cache": on}})
            run(stack, name, [[["user", "Hello"]]], 1)
        for count in callers:
            chats = workload(tokenizer, requests, seed=count)
            cached, plain = run(stack, "cached", chats, count), run(stack, "uncached", chats, count)
            if cached.texts != plain.texts:
                raise BenchmarkFailed(f"the texts differ: {cached.texts} and {plain.texts}")
            who = "1 caller" if count == 1 else f"{count} callers"
            times = (number(each.seconds / requests) for each in (cached, plain))
            rows.append((who, *times, f"{cached.cached_share:.0%}"))
            ratio = plain.seconds / cached.seconds
            targets.append(Target(f"speed with ÷ without the cache, {who}", ratio, "at least", 3))
    head = (f"{model}, {requests} requests", "with the cache, s a request", "without", "cached")
    return Report([table(head, rows)], targets)


if __name__ == "__main__":
    command()
