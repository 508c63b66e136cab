"""Which lane a worker serves next."""

from collections import Counter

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
