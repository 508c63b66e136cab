"""The sizes of `predict`'s requests, against servers that take a known time."""

import pytest

from batchline import DeadlineExceeded, Result
from batchline.client.sizing import AdaptiveSize


def sizes(seconds_for, timeout_ms=None, deadline=30):
    """The first 12 requests' sizes, given the seconds for a request's number and size."""
    size, sent = AdaptiveSize(timeout_ms), []
    for number in range(12):
        sent.append(size.items)
        seconds = seconds_for(number, size.items)
        error = DeadlineExceeded("late") if seconds > deadline else None
        size.answered([Result("0", 1, error)] * size.items, min(seconds, deadline))
    return sent


@pytest.mark.parametrize(
    "seconds_for",
    [lambda number, items: 0.02 + 1.2 * (number > 0), lambda number, items: 2],
    ids=["a queue that fills", "a distant model"],
)
def test_a_wait_that_is_the_same_for_any_size_does_not_shrink_requests(seconds_for):
    assert sizes(seconds_for)[-1] == 4096


@pytest.mark.parametrize(("per_item", "timeout_ms"), [(0.1, None), (0.001, 400)])
def test_no_request_of_a_slow_model_takes_half_of_its_deadline(per_item, timeout_ms):
    largest = max(sizes(lambda number, items: items * per_item, timeout_ms))
    assert largest * per_item < (timeout_ms or 30_000) / 1000 / 2


def test_a_version_with_a_short_deadline_of_its_own_gets_smaller_requests_after_one_miss():
    sent = sizes(lambda number, items: items * 0.001, deadline=0.5)
    assert sum(items > 500 for items in sent) == 1
