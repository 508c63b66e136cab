import random

import pytest

from workers.memory.leaks import Growth, LeakHistory, Room

MIB = 2**20
START, BUDGET, TOTAL = 100, 1000, 16000


def serve(grown_after, batches=5000, neighbours=0, outside=0, budget=BUDGET):
    """Return the MiB at which a model's processes were replaced, and the most that one held."""
    history, growth, age = LeakHistory(), Growth(START * MIB), 0
    replaced_at, most = [], 0
    for _ in range(batches):
        age += 1
        held = START + grown_after(age)
        most = max(most, held)
        sizes = held + neighbours, budget, TOTAL - held - neighbours - outside, TOTAL
        room = Room(*(size * MIB for size in sizes))
        if growth.rose_to(held * MIB) and history.must_replace(growth, room):
            history.record_replacement(growth)
            replaced_at.append(held)
            growth, age = Growth(START * MIB), 0
    return replaced_at, most


def test_a_leak_is_mostly_held_to_the_budget():
    replaced_at, _ = serve(lambda age: 20 * age, 900)
    assert replaced_at[:6] == pytest.approx([1020, 1940, 1020, 1020, 3780, 1020], rel=0.02)
    assert set(replaced_at[6:]) == {1020}


@pytest.mark.parametrize("each", [1, 30, 900, 2500])
@pytest.mark.parametrize("outside", [0, 8000])
@pytest.mark.parametrize("budget", [BUDGET, TOTAL // 2, TOTAL * 2])
def test_a_leak_never_uses_up_the_machine(each, outside, budget):
    replaced_at, most = serve(lambda age: each * age, 40_000, outside=outside, budget=budget)
    assert replaced_at
    assert most + outside < TOTAL


def test_a_model_that_needs_more_in_a_step_or_two_is_left_alone():
    assert serve(lambda age: 4000 if age < 50 else 9000)[0] == []


def test_memory_that_comes_and_goes_is_no_leak():
    swings = random.Random(0)
    assert serve(lambda age: 3000 if age == 1 else swings.randrange(3020))[0] == []


@pytest.mark.parametrize(("need", "replacements"), [(800, 0), (1500, 1), (3000, 4), (14800, 64)])
def test_a_cache_that_fills_slowly_comes_to_stay_if_the_machine_can_hold_it(need, replacements):
    replaced_at, most = serve(lambda age: min(10 * age, need), 50_000)
    assert (len(replaced_at), most) == (replacements, START + need)


def test_slight_growth_is_not_blamed_for_a_full_budget_or_a_full_machine():
    assert serve(lambda age: min(age, 100), neighbours=BUDGET, outside=14500)[0] == []
