import random

import pytest

from tests.fuzz import targets


@pytest.mark.parametrize("name", targets.TARGETS)
def test_damaged_requests_are_read_or_blamed_on_the_caller(name):
    seeds = targets.TARGETS[name][1]()
    assert any([targets.run(name, seed) for seed in seeds])  # noqa: C419
    chance = random.Random(0)
    outcomes = set()
    for _ in range(600):
        data = bytearray(chance.choice(seeds))
        place = chance.randrange(len(data))
        data[place : place + chance.choice([0, 1, 1, 1, 9999])] = chance.randbytes(1)
        outcomes.add(targets.run(name, bytes(data)))
    assert False in outcomes
