"""Who gets a canary, when it has failed, and the window over which it is monitored."""

import pytest

from batchline.core.config.version_config import VersionConfig
from batchline.core.releases.policies import Canary, CanaryPolicy, Tally, why_failed
from batchline.core.versions import Version
from batchline.store.telemetry import experiment_counts as store

KEYS = [f"user-{number}".encode() for number in range(10_000)]


def taken(percent, version="two", uid="terms"):
    canary = Canary(uid, Version(version, "m", 2, VersionConfig()), CanaryPolicy(percent))
    return {key for key in KEYS if canary.takes(key)}


def test_raising_the_share_keeps_those_on_the_challenger():
    shares = [taken(percent, uid=f"terms of {percent}") for percent in (0.5, 10, 50, 100)]
    assert [len(keys) for keys in shares] == pytest.approx([50, 1000, 5000, 10_000], 0.05, 20)
    assert shares[0] < shares[1] < shares[2] < shares[3] == set(KEYS)


def test_each_version_gets_its_own_callers():
    assert 50 < len(taken(10, "two") & taken(10, "three")) < 150


@pytest.mark.parametrize(
    ("tally", "reason"),
    [
        (Tally(49, 49, 49, 49), ""),
        (Tally(100, 200, 10, 5), ""),
        (Tally(100, 200, 11, 0), "11 of 200 items failed; the limit is 5%"),
        (Tally(100, 0, 0, 6), "6 of 100 requests took over 250 ms"),
    ],
)
def test_a_canary_fails_only_past_a_limit_and_with_enough_requests(tally, reason):
    found = why_failed(tally, CanaryPolicy(max_p95_ms=250))
    assert found.startswith(reason) if reason else not found


def test_an_old_good_record_does_not_hide_new_failures(redis_client, monkeypatch):
    def add(*counts):
        return store.add_tally(redis_client, "uid", Tally(*counts), min_requests=10)

    add(500, 500, 0, 0)
    assert add(500, 500, 0, 1) == Tally(1000, 1000, 0, 1)
    monkeypatch.setattr(store, "WINDOW_MS", 0)
    add(4, 4, 4, 0)
    # This window is old enough, but stays open until it has its ten requests.
    assert add(6, 6, 6, 0) == Tally(1010, 1010, 10, 1)
    assert add(1, 1, 1, 0) == Tally(11, 11, 11, 0) == store.read_tally(redis_client, "uid")
    assert all(redis_client.pttl(key) > 0 for key in redis_client.scan_iter())
