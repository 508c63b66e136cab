"""What a worker may start next. No Redis, thread or clock is involved."""

from hypothesis import given, settings
from hypothesis import strategies as st

from workers.scheduling.policy import (
    MAX_SLOTS,
    Cost,
    Demand,
    Paused,
    Running,
    plan,
    wants_instance,
)

LANES = ["live", "background", "shadow"]
SLEEPS, SPINS, BRIEF = Cost(3, 0), Cost(3, 1), Cost(0.001, 1)


def full(running, cores=2, now=0.0, **waiting):
    """The versions that must wait. `running` gives each running version's cost."""
    turns = [Running(uid, "live", 0, cost) for uid, cost in running.items()]
    demands = {uid: Demand(1, cost) for uid, cost in (running | waiting).items()}
    return set(plan(turns, [], demands, LANES, cores, now).full) - set(running)


def fill(demand, cores):
    """How many turns of one version with an endless backlog are started."""
    running = []
    while not (next_ := plan(running, [], {"a": demand}, LANES, cores, 0)).full and next_.lanes:
        running.append(Running("a", "live", 0, demand.cost))
    return len(running)


def test_models_that_wait_use_no_core():
    assert full({"a": SLEEPS, "b": SLEEPS, "c": SLEEPS}, d=SPINS) == set()
    assert full({"a": SPINS, "b": SPINS}, c=SLEEPS) == set()


def test_a_model_that_computes_waits_for_a_core():
    assert full({"a": SPINS}, b=SPINS) == set()
    assert full({"a": SPINS, "b": SPINS}, c=SPINS) == {"c"}
    assert full({"a": SPINS, "b": SPINS}, cores=64, c=SPINS) == set()


def test_a_model_that_can_use_every_core_is_not_starved_by_one_that_uses_few():
    assert full({"a": SPINS}, cores=8, wide=Cost(3, 8)) == set()


def test_a_short_turn_does_not_wait_for_much_longer_ones():
    busy = {"a": SPINS, "b": SPINS}
    assert full(busy, iris=BRIEF, forest=Cost(0.02, 1), long=Cost(1, 1)) == {"long"}
    assert full(busy, now=2.95, iris=BRIEF, forest=Cost(0.02, 1)) == {"forest"}


def test_turns_that_spin_for_ever_keep_nobody_out():
    assert full({"a": SPINS, "b": SPINS}, now=16, c=SPINS) == set()


def test_one_version_fills_the_cores_and_no_more():
    assert [fill(Demand(64, SPINS), cores) for cores in (1, 2, 16)] == [1, 2, 16]
    assert fill(Demand(64, Cost(1, 4)), 16) == 4
    assert fill(Demand(3, SPINS), 16) == 3
    assert fill(Demand(4, SLEEPS), 1) == 4


def test_a_concurrency_in_the_config_is_obeyed_whatever_the_cores():
    assert fill(Demand(4, SPINS, insists=True), 2) == 4


def test_slots_are_bounded():
    assert fill(Demand(10**6, SLEEPS), 2) == MAX_SLOTS


def test_a_turn_that_fills_its_batch_keeps_its_version_and_no_core():
    running = [Running("a", "live", 0, Cost(1, 2), filling=True)]
    demands = {"a": Demand(4, Cost(1, 2), insists=True), "b": Demand(1, SPINS)}
    assert plan(running, [], demands, LANES, 2, 0).full == ["a"]


def test_one_shadow_runs_at_a_time_and_nothing_waits_for_it():
    running = [Running("a", "shadow", 0, Cost(3, 2))]
    demands = {"a": Demand(1, Cost(3, 2)), "b": Demand(1, SPINS)}
    next_ = plan(running, [], demands, LANES, 2, 0)
    assert (next_.lanes, next_.full) == (["live", "background"], ["a"])


def test_background_slices_give_way_to_the_lanes_that_are_owed_more():
    def after(lanes, due):
        return plan([], [Paused("a", rolling=False, due=due)], {}, lanes, 2, 0)

    assert after(LANES, due=False) == (None, ["live"], [], [0])
    assert after(LANES, due=True).resume == 0
    assert after(["background", "live", "shadow"], due=False).resume == 0


def test_paused_work_waits_for_its_versions_instance():
    running, demands = [Running("a", "live", 0, SPINS)], {"a": Demand(1, SPINS)}
    next_ = plan(running, [Paused("a", rolling=False, due=True)], demands, LANES, 2, 0)
    assert next_ == (None, LANES, ["a"], [])


def test_items_may_join_a_rolling_batch_between_ticks_while_it_has_room():
    def after(**fields):
        return plan([], [Paused("a", rolling=True, **fields)], {}, LANES, 2, 0)

    assert after(due=False, has_room=True) == (None, LANES, [], [0])
    assert after(due=False, has_room=False).full == ["a"]
    assert after(due=True).resume == 0


def test_a_backlog_gets_another_instance_only_if_that_has_a_core_to_use():
    assert wants_instance(Demand(1, Cost(0.02, 1)), 2)
    assert not wants_instance(Demand(2, Cost(0.02, 0.4)), 2)
    assert not wants_instance(Demand(1, Cost(0.02, 2)), 2)
    assert not wants_instance(Demand(1, BRIEF), 64)


costs = st.builds(Cost, st.floats(0, 5), st.floats(0, 8))
demands = st.builds(Demand, st.integers(1, 4), costs, st.booleans())


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(st.sampled_from("abcde"), demands, min_size=1), st.integers(1, 8))
def test_something_always_starts_and_no_version_passes_its_instances(demands, cores):
    running = []
    while allowed := sorted(set(demands) - set(plan(running, [], demands, LANES, cores, 0).full)):
        running.append(Running(allowed[0], "live", 0, demands[allowed[0]].cost))
        assert sum(turn.uid == allowed[0] for turn in running) <= demands[allowed[0]].instances
    assert running
