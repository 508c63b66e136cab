import time

import numpy as np

from batchline.core.data.items import Block
from batchline.store.queue.consumer import ClaimedEntry, EntryState
from batchline.store.queue.settlements import Work
from workers.scheduling.batch_sizing import QUICK_SECONDS
from workers.scheduling.yielding import Sliced, Yielding


def claimed(*sizes):
    """An entry for each size. An item's value is 100 times its request's number, plus its index."""
    entries = []
    for number, size in enumerate(sizes):
        block = Block(list(range(size)), {"x": np.arange(size) + 100 * number})
        work = Work(str(number), "", block, (), 0, 0, False, "key")
        entries.append(ClaimedEntry(str(number), EntryState(size, 0, ""), [work]))
    return Sliced(entries)


def turn(yielding, sliced, batch, live_waits=lambda: False):
    """The values in each slice, with a model that is slow enough for a look after every one."""
    slices = []
    for taken in yielding.slices(sliced, batch, live_waits):
        for work in taken:
            expected = [100 * int(work.request) + index for index in work.block.indexes]
            assert work.block.tensors["x"].tolist() == expected
        slices.append([value for work in taken for value in work.block.tensors["x"].tolist()])
        time.sleep(QUICK_SECONDS)
    return slices


def test_with_no_live_work_a_turn_runs_the_whole_claim_in_batches():
    sliced = claimed(6, 1, 3)
    slices = turn(Yielding(), sliced, 4)
    assert slices == [[0, 1, 2, 3], [4, 5, 100, 200], [201, 202]]
    assert not sliced.left


def test_live_work_ends_a_turn_after_its_batch_and_the_rest_runs_in_quarters():
    sliced, waits = claimed(19), iter([False, True])
    yielding = Yielding()
    assert turn(yielding, sliced, 8, lambda: next(waits)) == [list(range(8)), list(range(8, 16))]
    yielding.ran_live()
    assert [turn(yielding, sliced, 8) for _ in range(2)] == [[[16, 17]], [[18]]]
    assert not sliced.left


def test_a_turn_gets_on_even_if_live_work_waits_that_this_worker_cannot_run():
    assert turn(Yielding(), claimed(9), 4, lambda: True) == [[0, 1, 2, 3]]
