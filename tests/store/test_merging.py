"""Small requests that are queued together share an entry and its arrays, and nothing else."""

import numpy as np
import pytest

from batchline.core.data.items import Block, Items
from batchline.core.data.tensors import object_array
from batchline.core.errors import ModelError, TooLarge
from batchline.store import keys
from batchline.store.queue import messages
from batchline.store.queue.settlements import Settlement
from tests.store.queues import LANES, WEB, request, requests_in, version


def holding(id, values, indexes=None, parameters=None, **fields):
    indexes = indexes or list(range(len(values)))
    x = object_array(values, [len(values)]) if isinstance(values[0], str) else np.array(values)
    items = Items(max(indexes) + 1, [Block(indexes, {"x": x}, parameters or {})])
    return request(id, **fields) | {"items": items}


def claim(queues, *requests):
    queues.send_together(*requests)
    consumer = queues.consumer()
    claimed = consumer.claim(LANES, None)
    return consumer, claimed, Settlement(claimed.queue, [entry.id for entry in claimed.entries])


def answers(queues):
    return {
        (id, index): outcome.error[0] if outcome.error else block.tensors["y"][at].item()
        for outcome in queues.replies()
        for id, block in outcome.blocks()
        for at, index in enumerate(block.indexes)
    }


def test_alike_requests_reach_the_worker_as_one_block_and_get_their_own_results(queues):
    requests = holding("a", [1, 2]), holding("b", [3], indexes=[5]), holding("c", [4])
    consumer, claimed, settlement = claim(queues, *requests)
    (entry,) = claimed.entries
    (work,) = entry.work
    assert work.block.tensors["x"].tolist() == [1, 2, 3, 4]
    settlement.succeed(work, work.block.indexes, {"y": work.block.tensors["x"] * 10})
    consumer.settle(settlement)
    assert answers(queues) == {("a", 0): 10, ("a", 1): 20, ("b", 5): 30, ("c", 0): 40}


def test_an_error_reaches_only_the_items_that_had_it(queues):
    requests = holding("a", [1, 2]), holding("b", [3]), holding("c", [4])
    consumer, claimed, settlement = claim(queues, *requests)
    (work,) = claimed.entries[0].work
    settlement.fail(work, [1, 2], ModelError("no"))
    settlement.succeed(work, [3, 0], {"y": np.array([40, 10])})
    consumer.settle(settlement)
    failed = {("a", 1): "model_error", ("b", 0): "model_error"}
    assert answers(queues) == {("a", 0): 10, ("c", 0): 40} | failed


@pytest.mark.parametrize(
    "other",
    [
        holding("b", [[1, 2]]),
        holding("b", [1], parameters={"top": 2}),
        holding("b", [1], outputs=("y",)),
        holding("b", [1], timeout_ms=5000),
    ],
)
def test_requests_that_differ_share_an_entry_and_no_block(queues, other):
    (entry,) = claim(queues, holding("a", [1]), other)[1].entries
    assert [work.request for work in entry.work] == ["a", "b"]


def test_two_keys_share_no_entry(queues):
    requests = [holding(id, [1], key=key) for id, key in ["ak", "bl", "ck", "dl"]]
    entries = claim(queues, *requests)[1].entries
    by_key = {entry.state.key: requests_in([entry]) for entry in entries}
    assert by_key == {"k": ["a", "c"], "l": ["b", "d"]}


def test_texts_are_merged_and_counted_by_their_bytes(queues):
    (entry,) = claim(queues, holding("a", ["é" * 100]), holding("b", ["", "z"]))[1].entries
    (work,) = entry.work
    assert work.block.tensors["x"].tolist() == ["é" * 100, "", "z"]
    assert 200 < queues.depth()[1] < 220


def test_a_small_text_that_its_queue_cannot_hold_is_too_large(queues):
    with pytest.raises(TooLarge):
        queues.send_together(holding("a", ["€" * 400], to=version(max_queued_bytes=1024)))


def test_large_results_of_merged_requests_travel_and_are_limited_apart(queues):
    consumer, claimed, settlement = claim(queues, holding("a", [1]), holding("b", [2]))
    (work,) = claimed.entries[0].work
    y = np.repeat(np.array([[1], [2]], np.uint8), 3 * 2**20, axis=1)
    settlement.succeed(work, [0, 1], {"y": y})
    consumer.settle(settlement)
    found = {}
    for notice in map(messages.decode_large, queues.client.lrange(keys.replies(WEB), 0, -1)):
        (outcome,) = messages.decode_outcomes(queues.client.get(notice.blob)).outcomes
        ((id, block),) = outcome.blocks()
        found[notice.request] = id, block.indexes, set(block.tensors["y"].ravel().tolist())
    assert found == {"a": ("a", [0], {1}), "b": ("b", [0], {2})}
