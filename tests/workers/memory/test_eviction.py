import pytest

from workers.memory.eviction import CacheEntry, Memory, choose_evictions

BUDGET = Memory(100, 1000)


def entry(uid, host, device=0, evictable=True):
    return CacheEntry(uid, Memory(host, device), evictable)


def new(host, device=0):
    return entry("new", host, device, evictable=False)


@pytest.mark.parametrize(
    ("needed", "versions", "chosen"),
    [
        (10, 9, ([], True)),
        (10, 3, (["a"], True)),
        (70, 9, (["a", "c"], True)),
        (71, 9, (["a", "c"], False)),
    ],
)
def test_the_least_recently_used_go_first_and_only_as_many_as_needed(needed, versions, chosen):
    entries = [entry("a", 30), entry("b", 30, evictable=False), entry("c", 30), new(needed)]
    assert choose_evictions(entries, BUDGET, versions) == chosen


def test_a_version_over_the_whole_budget_runs_alone():
    assert choose_evictions([entry("a", 30), new(500)], BUDGET, 9) == (["a"], True)


def test_the_gpus_bytes_do_not_count_against_the_host():
    assert choose_evictions([entry("a", 10, 500), new(10, 500)], BUDGET, 9) == ([], True)


@pytest.mark.parametrize(("needed", "evicted"), [(300, ["a"]), (5000, ["a", "b"])])
def test_a_full_gpu_evicts_only_versions_that_use_it(needed, evicted):
    entries = [entry("remote", 1), entry("a", 10, 400), entry("b", 10, 400), new(10, needed)]
    assert choose_evictions(entries, BUDGET, 9) == (evicted, True)
