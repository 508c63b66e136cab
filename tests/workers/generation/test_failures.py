"""Streams while workers stop and die."""

from itertools import islice

import pytest

from tests.support.generation import ENDLESS, register_letters, repeated, streaming, text_of


@pytest.fixture(scope="module")
def own(make_module_stack):
    stack = make_module_stack()
    register_letters(stack, "letters")
    return stack


def test_item_that_kills_the_worker_fails_alone_and_no_text_repeats(own):
    asked = {"max_new_tokens": 300, "temperature": 1, "seed": 7}
    with streaming(own, "letters", "slow", **asked) as events:
        first = list(islice(events, 3))
        with streaming(own, "letters", "exit") as fatal:
            *tokens, last = fatal
        *rest, done = events
    assert (text_of(tokens), last["data"]["error"]["code"]) == ("exi", "worker_crashed")
    undisturbed = own.predict("letters", {"prompt": "slow"}, parameters=asked).json()
    assert done["data"]["results"] == undisturbed["results"]
    assert text_of(first + rest) == undisturbed["results"][0]["outputs"]["text"]


def test_stream_moves_to_another_worker_when_its_own_stops(own):
    with streaming(own, "letters", "slow", max_new_tokens=ENDLESS) as events:
        tokens = [next(events)]
        assert own.worker.terminate() == 0
        with own.redis_client() as redis:
            handed_over = max(
                redis.llen(key) for key in redis.scan_iter("bl1:tokens:*", _type="list")
            )
        own.start_worker()
        tokens += islice(events, handed_over + 20)
    assert text_of(tokens) == repeated("slow", handed_over + 21)


def test_stream_ends_with_an_error_when_redis_dies_and_the_next_one_works(own):
    with streaming(own, "letters", "slow", max_new_tokens=ENDLESS) as events:
        next(events)
        own.redis.kill()
        assert list(events)[-1]["data"]["error"]["code"] == "unavailable"
    own.start_redis()
    own.wait_ready()
    with streaming(own, "letters", "ab$") as events:
        assert text_of(events) == "ab"
