"""The scheduler, sampling and text, with no framework and no server."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.core.config.version_config import parse_config
from batchline.core.errors import InvalidConfig, ModelError
from tests.support.letters import Bytes, Letters
from workers.generation.generator import Generation, Sampling
from workers.generation.runtime import Rolling
from workers.generation.scheduler import Scheduler
from workers.generation.text import Detokenizer, Stops


def start(*generations, sequences=8, **limits):
    model = Letters()
    vars(model).update(limits)
    scheduler = Scheduler(model, sequences, lambda error: ModelError(str(error)))
    for generation in generations:
        scheduler.add(generation)
    return scheduler, model


def run(*generations, **limits):
    scheduler, model = start(*generations, **limits)
    while scheduler:
        scheduler.tick()
    assert not model.slots.size
    return model.calls


def text(generation):
    return generation.outputs()["text"].item()


def test_sequence_joins_as_soon_as_another_leaves():
    calls = run(*(Generation("ab", Sampling(count)) for count in (1, 4, 2)), sequences=2)
    assert calls == [[2, 2], [1, 2], [1, 1], [1]]


def test_cache_budget_holds_back_a_sequence_and_those_behind_it():
    first, large, small = (Generation("ab", Sampling(count)) for count in (4, 6, 1))
    scheduler, _ = start(first, large, small, max_cache_tokens=11)
    assert (scheduler.running, len(scheduler.waiting) > 0) == ([first], True)
    scheduler.remove(first)
    scheduler.tick()
    assert (text(small), scheduler.running) == ("a", [large])


def test_long_prompt_is_read_in_chunks_while_others_go_on():
    long, short = Generation("x" * 25, Sampling(1)), Generation("ab", Sampling(3))
    assert run(long, short, prefill_tokens=10) == [[2, 8], [1, 10], [1, 7]]
    assert (text(long), text(short)) == ("x", "aba")


def test_overdue_sequences_leave_whether_running_or_waiting():
    running, waiting = (Generation("a", Sampling(9), deadline=5) for _ in range(2))
    scheduler, model = start(running, waiting, sequences=1)
    scheduler.tick(4)
    scheduler.tick(5)
    assert running.error.code == waiting.error.code == "deadline_exceeded"
    assert (len(scheduler), model.slots.size, len(running.pieces)) == (0, 0, 1)


@pytest.mark.parametrize("place", range(3))
def test_sequence_that_makes_the_model_raise_fails_alone(place):
    good = [Generation("abc", Sampling(7)) for _ in range(2)]
    bad = Generation("raise", Sampling(7))
    run(*good[:place], bad, *good[place:])
    assert (str(bad.error), [text(each) for each in good]) == ("asked to", ["abcabca"] * 2)


def test_suspect_shares_no_call():
    calls = run(
        Generation("a", Sampling(1), alone=True), *(Generation("bc", Sampling(1)) for _ in "12")
    )
    assert calls == [[2, 2], [1]]


def test_text_ends_where_the_context_does():
    generation = Generation("abc", Sampling(100))
    run(generation, context=5)
    assert (text(generation), generation.pieces[-1].finish_reason) == ("ab", "length")


def test_seeded_sample_is_the_same_in_any_batch_and_after_resuming():
    def sample(seed=1):
        return Generation("abc", Sampling(30, temperature=1, seed=seed, ignore_eos=True))

    alone, beside, other, resumed = sample(), sample(), sample(2), sample()
    run(alone)
    resumed.pieces = alone.pieces[:11]
    run(other, beside, resumed)
    assert alone.pieces == beside.pieces == resumed.pieces != other.pieces


@settings(derandomize=True, deadline=None)
@given(st.text("abé🙂", max_size=20), st.text("abé🙂", min_size=1, max_size=3))
def test_no_piece_splits_a_character_or_shows_part_of_a_stop(whole, stop):
    detokenizer, stops = Detokenizer(Bytes().decode, list("🙂é".encode())), Stops([stop])
    shown = ""
    for token in whole.encode():
        shown += stops.add(detokenizer.add(token))
        if stops.found:
            break
    assert shown + stops.withheld == whole.partition(stop)[0]
    assert stop.startswith(stops.withheld)
    assert stops.found == (stop in whole)


def test_text_held_for_a_stop_that_never_comes_is_given_at_the_end():
    generation = Generation("ab", Sampling(4, stop=("abx",)))
    run(generation)
    assert [piece.text for piece in generation.pieces] == ["", "", "ab", "ab"]


def test_config_may_tighten_a_parameter_but_not_loosen_or_invent_one():
    def complete(**spec):
        config = parse_config({"signature": {"parameters": [spec]}})
        return Rolling(Letters()).complete(config)

    config = complete(name="max_new_tokens", type="integer", max=100)
    assert config.signature.parameters[0].default == config.signature.parameters[0].max == 100
    assert Rolling(Letters()).complete(config) == config
    for spec in ({"name": "top_p", "max": 2}, {"name": "beams"}):
        with pytest.raises(InvalidConfig, match=spec["name"]):
            complete(type="number", **spec)
