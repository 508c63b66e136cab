"""The worker's pure choices: which lane is next, and which versions are evicted."""

from collections import Counter

from workers.lifecycle.eviction import CacheBudget, CacheEntry, choose_evictions
from workers.scheduling.lanes import Lanes


def spend(lanes, costs, turns):
    spent = Counter()
    for _ in range(turns):
        lane = next(lane for lane in lanes.order if lane in costs)
        lanes.charge(lane, costs[lane])
        spent[lane] += costs[lane]
    return spent


def test_background_gets_a_tenth_of_the_time_if_its_turns_are_not_much_shorter():
    for cost in (0.0025, 0.01, 0.1):
        spent = spend(Lanes(), {"live": 0.01, "background": cost, "shadow": 0.01}, 20_000)
        assert 0.1 < spent["background"] / spent.total() < 0.13


def test_one_long_live_turn_lets_only_one_background_turn_ahead_of_live():
    lanes = Lanes()
    lanes.charge("live", 3)
    assert spend(lanes, {"live": 1, "background": 0.25}, 2) == {"background": 0.25, "live": 1}


def test_an_idle_lane_saves_up_no_time():
    lanes = Lanes()
    spend(lanes, {"live": 1}, 1000)
    assert spend(lanes, {"live": 1, "background": 1}, 8) == {"background": 1, "live": 7}


def test_the_least_recently_used_go_first_and_only_as_many_as_needed():
    entries = [CacheEntry("a", 30, True), CacheEntry("b", 30, False), CacheEntry("c", 30, True)]
    assert choose_evictions(entries, 10, CacheBudget(100, 9)) == []
    assert choose_evictions(entries, 10, CacheBudget(100, 3)) == ["a"]
    assert choose_evictions(entries, 70, CacheBudget(100, 9)) == ["a", "c"]
    assert choose_evictions(entries, 71, CacheBudget(100, 9)) is None


def test_a_version_over_the_whole_budget_runs_alone():
    assert choose_evictions([CacheEntry("a", 30, True)], 500, CacheBudget(100, 9)) == ["a"]
