"""The prefix cache, under the scheduler and through the API, with no framework."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.core.errors import ModelError
from tests.support.generation import register_letters
from tests.support.letters import Letters
from tests.support.processes import wait_until
from workers.generation.generator import Generation, Sampling
from workers.generation.scheduler import Scheduler

SYSTEM = "You answer in rhyme, and you never say more than ten words. Ask:"  # 64 tokens


class Checked(Letters):
    """Checks that each sequence attends to its own tokens, and fails the calls that it is told."""

    def __init__(self, failures=(), **limits):
        super().__init__()
        vars(self).update(limits)
        self.failures = iter(failures)
        self.scheduler = Scheduler(self, 8, lambda error: ModelError(str(error)))
        self.read = 0

    def forward(self, chunks):
        if len(chunks) > 1 and next(self.failures, False):
            for generation, start, tokens in chunks:
                self.stored[self.slots.take(generation, start + len(tokens))[start:]] = 0
            raise RuntimeError("failed halfway")
        logits = super().forward(chunks)
        for generation, start, tokens in chunks:
            length = start + len(tokens)
            held = self.stored[self.slots.take(generation, length)].tolist()
            if held != generation.state.tokens[:length] or self.slots.size > self.max_cache_tokens:
                pytest.fail("a sequence's cache is wrong, or the cache is too large")
            self.read += len(tokens)
        return logits

    def run(self, *generations):
        """Return how many tokens each found in the cache."""
        for generation in generations:
            self.scheduler.add(generation)
        while self.scheduler:
            self.scheduler.tick()
        assert not any(generation.error for generation in generations)
        return [generation.cached_tokens for generation in generations]


def ask(prompt, owner="a", count=2):
    return Generation(prompt, Sampling(count), owner=owner)


def test_later_request_reads_only_what_is_new():
    model = Checked()
    assert model.run(ask(SYSTEM + "why?")) == [0]
    model.read = 0
    assert (model.run(ask(SYSTEM + "how?")), model.read) == ([64], 5)
    # The last token is always read, and a change ends the prefix at the block before it.
    assert model.run(ask(SYSTEM), ask(SYSTEM.replace("more", "less") + "?")) == [48, 32]


def test_requests_that_arrive_together_read_their_prefix_once_and_at_full_speed():
    model = Checked(prefill_tokens=32)
    assert sorted(model.run(*(ask(f"{SYSTEM}{n}?", count=1) for n in range(8)))) == [0] + [64] * 7
    assert (model.read, model.calls[:2]) == (64 + 8 * 2, [[32], [32]])


def test_next_turn_reuses_the_answer_too():
    model, first = Checked(), ask(SYSTEM, count=33)
    model.run(first)
    assert model.run(ask(SYSTEM + first.outputs()["text"].item() + " Go on.")) == [96]


@pytest.mark.parametrize("owners", ["ab", ("", "")])
def test_prefix_is_never_shared_between_owners_or_without_one(owners):
    model = Checked()
    assert model.run(*(ask(SYSTEM + "?", owner) for owner in owners)) == [0, 0]
    assert model.run(ask(SYSTEM + "?", "c"), ask(SYSTEM + "?", "")) == [0, 0]


def test_cache_that_is_off_keeps_nothing():
    model = Checked(caches_prefixes=False)
    assert (model.run(ask(SYSTEM), ask(SYSTEM)), model.slots.size) == ([0, 0], 0)


def test_least_recently_used_prefix_gives_way_from_its_end_and_nobody_waits():
    model, other = Checked(max_cache_tokens=140), SYSTEM.upper()
    for prompt in (SYSTEM, other, SYSTEM):
        model.run(ask(prompt + "?"))
    model.scheduler.add(ask("x" * 38, "b"))
    assert not model.scheduler.waiting
    model.run()
    assert model.run(ask(SYSTEM + "?"), ask(other + "?")) == [64, 32]


def test_cache_grows_for_prefixes_only_if_the_device_has_room():
    for spare, size in ((True, 2048), (False, 1024)):
        model = Checked(can_spare=lambda _, spare=spare: spare)
        model.run(ask("a" * 900))
        model.run(ask("b" * 900))
        assert model.slots.size == size


def test_follower_reads_on_when_the_first_is_cancelled():
    model, first, second = Checked(prefill_tokens=20), ask(SYSTEM), ask(SYSTEM + "?")
    model.scheduler.add(first)
    model.scheduler.add(second)
    model.scheduler.tick()
    model.scheduler.remove(first)
    model.run()
    assert (second.cached_tokens, second.outputs()["text"]) == (16, "Yo")


def test_resumed_stream_counts_only_its_prompt_as_cached():
    model, first, resumed = Checked(), ask("abcde" * 4, count=40), ask("abcde" * 4, count=40)
    model.run(first)
    resumed.pieces = first.pieces[:30]
    assert (model.run(resumed), resumed.pieces) == ([20], first.pieces)


_PROMPTS = st.lists(st.sampled_from(["a" * 9, "b" * 16, "ab" * 12]), min_size=1, max_size=4)
_ARRIVALS = st.tuples(_PROMPTS, st.sampled_from("aab"), st.integers(1, 20), st.integers(-2, 4))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(_ARRIVALS, min_size=4), st.lists(st.booleans()), st.sampled_from([3, 20, 200]))
def test_texts_are_right_through_evictions_failures_and_cancellations(arrivals, failures, prefill):
    model, asked = Checked(failures, max_cache_tokens=200, prefill_tokens=prefill), []
    for parts, owner, count, ticks in arrivals:
        asked.append(ask("".join(parts), owner, count))
        model.scheduler.add(asked[-1])
        for _ in range(abs(ticks)):
            model.scheduler.tick()
        if ticks < 0:
            model.scheduler.remove(asked.pop(len(asked) // 2))
    model.run()
    for each in asked:
        assert each.outputs()["text"] == (each.prompt * 3)[: each.sampling.max_new_tokens]
    # No slot was lost: one sequence can still fill the cache.
    model.run(ask("c" * 199, count=1))


def test_each_key_is_told_of_its_own_cached_tokens_and_they_are_counted(stack):
    name = register_letters(stack, "letters-cached")
    body = {"items": [{"inputs": {"prompt": SYSTEM + "?"}}], "parameters": {"max_new_tokens": 2}}

    def cached(headers):
        reply = stack.http.post(f"/api/v1/models/{name}/predict", json=body, headers=headers)
        return reply.json()["results"][0]["outputs"].get("cached_tokens", 0)

    keys = [None, None, stack.manage_headers, stack.manage_headers, None]
    assert [cached(headers) for headers in keys] == [0, 64, 0, 64, 64]
    line = f'batchline_tokens_total{{kind="cached",model="{name}",version="1"}} 192'
    wait_until(lambda: line in stack.http.get("/metrics").text, line)
