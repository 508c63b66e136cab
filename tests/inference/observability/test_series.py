"""Tests the traffic series, and the charts that are drawn from them."""

import asyncio
from collections import Counter

import msgspec
import numpy as np
import pytest

from batchline.store.connection import connect_async
from batchline.store.telemetry.counters import Counters, add_counts, read_counts
from batchline.store.telemetry.failure_log import FailureBuffer
from batchline.store.telemetry.hand_over import hand_over
from batchline.store.telemetry.percentiles import LATENCY, MODEL_CALL, QUEUE_WAIT
from batchline.store.telemetry.series import RINGS, Counts, fold_counts, read_series, total
from inference.admin.charts import charts
from inference.observability import metrics, traffic

PERCENTILES = ("p50_ms", "p95_ms", "p99_ms")


def busy(ok=90, **errors):
    """Ten batches of nine, which each waited 2 ms and ran for 5 ms."""
    counts = Counter({"items:ok": ok} | {f"items:{code}": n for code, n in errors.items()})
    metrics.QUEUE_TIME.observe(counts, 0.002, 90)
    metrics.COMPUTE_TIME.observe(counts, 0.005, 10)
    metrics.BATCH_SIZE.observe(counts, 9, 10)
    QUEUE_WAIT.observe(counts, 0.002, 90)
    MODEL_CALL.observe(counts, 0.005, 10)
    return counts


@pytest.mark.parametrize("period", RINGS)
def test_a_series_sums_processes_and_versions_but_not_other_models(redis_client, period):
    add_counts(redis_client, {"m@1": busy(model_error=4), "m2@1": busy()})
    fold_counts(redis_client)
    add_counts(redis_client, {"m@1": busy(invalid_input=16), "m@2": busy(ok=200)})
    add_counts(redis_client, {"m@1": Counter({"refused:unavailable": 3, "tokens:prompt": 7})})

    one = traffic.series("m", period, version=1)
    assert one["total"] | {"items_per_second": 0} == {
        "items": 200,
        "items_per_second": 0,
        "errors": 20,
        "failed": 4,
        "error_rate": 0.1,
        "refused": 3,
        "latency": dict.fromkeys(PERCENTILES),
        "queue": pytest.approx(dict.fromkeys(PERCENTILES, 2), rel=0.05),
        "compute": pytest.approx(dict.fromkeys(PERCENTILES, 5), rel=0.05),
        "queue_ms": 2,
        "compute_ms": 5,
        "batch_size": 9,
    }
    step, size = RINGS[period]
    assert 200 / (step * size) <= one["total"]["items_per_second"] <= 200 / (step * (size - 1))
    assert len(one["points"]) == size
    assert sum(point["items"] for point in one["points"][-2:]) == 200
    whole = traffic.series("m", period)
    assert (whole["total"]["items"], whole["versions"]) == (400, [1, 2])
    assert read_counts(redis_client)["m@1"]["items:ok"] == 180


def test_percentiles_are_within_five_percent_for_each_version_and_for_all(redis_client):
    random = np.random.default_rng(0)
    seconds = {1: random.lognormal(-7, 1, 3000), 2: random.lognormal(1, 2, 300)}
    for number, all_of_them in seconds.items():
        for part in np.split(all_of_them, 3):
            counts = Counter()
            for each in part:
                LATENCY.observe(counts, each)
            add_counts(redis_client, {f"m@{number}": counts})
            fold_counts(redis_client)

    def true(values):
        found = np.percentile(values * 1000, [50, 95, 99], method="inverted_cdf")
        return pytest.approx(dict(zip(PERCENTILES, found, strict=True)), rel=0.05)

    series = traffic.series("m", "day")
    for whole, versions in ((series["total"], series["by_version"]), traffic.recent_traffic()["m"]):
        assert whole["latency"] == true(np.concatenate([*seconds.values()]))
        by_version = {each["version"]: each["latency"] for each in versions}
        assert by_version == {number: true(values) for number, values in seconds.items()}


def test_many_busy_versions_are_moved_in_short_calls_and_none_is_lost(redis_client, redis_url):
    def scripts_run():
        ran = redis_client.info("commandstats")["cmdstat_evalsha"]["calls"]
        redis_client.config_resetstat()
        return ran

    counts, handed = busy(), Counters()
    for seconds in np.geomspace(1e-4, 10, 120):
        LATENCY.observe(counts, seconds)
    sent = {f"m@{number}": counts for number in range(1, 21)}
    redis_client.config_resetstat()
    add_counts(redis_client, sent)
    assert scripts_run() >= 7

    async def from_a_pools_redis():
        async with connect_async(redis_url) as client:
            await hand_over(client, handed, FailureBuffer())

    asyncio.run(from_a_pools_redis())
    assert scripts_run() >= 3
    assert (handed.take(everything=True), redis_client.keys()) == (sent, [])
    add_counts(redis_client, sent)
    scripts_run()
    fold_counts(redis_client)
    assert scripts_run() >= 20
    assert [each["items"] for each in traffic.series("m")["by_version"]] == [90] * 20


def test_a_point_without_percentiles_is_read_and_added_to(redis_client):
    step, size = RINGS["week"]
    slot = int(fold_counts(redis_client)) // step
    stored = msgspec.msgpack.encode([1, slot, [7, 0, 0, 0, 0, 0, 0, 0, 0]])
    redis_client.hset("bl1:series:m@1", f"{step}:{slot % size}", stored)
    redis_client.zadd("bl1:active", {"m@1": slot * step})
    assert traffic.series("m", "week")["total"]["items"] == 7
    add_counts(redis_client, {"m@1": busy()})
    assert traffic.series("m", "week")["total"]["items"] == 97


def test_a_point_of_an_earlier_round_is_neither_shown_nor_added_to(redis_client):
    step, size = RINGS["hour"]
    now = int(fold_counts(redis_client)) // step
    old = {
        f"{step}:{slot % size}": msgspec.msgpack.encode([1, slot, Counts(ok=1000)])
        for slot in range(now - 2 * size, now - size)
    }
    redis_client.hset("bl1:series:m@1", mapping=old)
    add_counts(redis_client, {"m@1": busy()})
    assert total(read_series(redis_client, "hour", bool).versions["m@1"]).ok == 90
    assert redis_client.hlen("bl1:series:m@1") == size + len(RINGS) - 1


def test_whatever_a_series_stores_expires(redis_client):
    add_counts(redis_client, {"m@1": busy()})
    assert all(
        redis_client.ttl(f"bl1:{key}") > 0 for key in ("fresh:m@1", "fresh:m@1:bins", "unfolded")
    )
    fold_counts(redis_client)
    assert {key for key in redis_client.scan_iter() if redis_client.ttl(key) < 0} == {
        b"bl1:counted"
    }


def test_a_chart_stacks_its_layers_under_a_round_top(redis_client):
    add_counts(redis_client, {"m@1": busy()})
    series = traffic.series("m", "week")
    at = next(at for at, point in enumerate(series["points"]) if point["items"])
    series["points"][at]["latency"] = {"p50_ms": 5, "p95_ms": 5, "p99_ms": 7}
    _, latency, size, *_ = charts(series)
    assert latency.marks == ["8 ms", "4 ms", "0"]
    assert [layer.path for layer in latency.layers] == [
        f"M{at} 100.00v-62.50h1v62.50z",
        "",
        f"M{at} 37.50v-25.00h1v25.00z",
    ]
    assert latency.tips[at].endswith(": 5 ms p50, 5 ms p95, 7 ms p99")
    assert size.marks == ["10", "5", "0"]
