"""Tests the traffic series, and the charts that are drawn from them."""

from collections import Counter

import msgspec
import pytest

from batchline.store.telemetry.counters import add_counts, read_counts
from batchline.store.telemetry.series import RINGS, Counts, fold_counts, read_series, total
from inference.admin.charts import charts
from inference.observability import metrics, traffic


def busy(ok=90, **errors):
    """Ten batches of nine, which each waited 2 ms and ran for 5 ms."""
    counts = Counter({"items:ok": ok} | {f"items:{code}": n for code, n in errors.items()})
    metrics.QUEUE_TIME.observe(counts, 0.002, 90)
    metrics.COMPUTE_TIME.observe(counts, 0.005, 10)
    metrics.BATCH_SIZE.observe(counts, 9, 10)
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
    assert redis_client.ttl("bl1:fresh") > 0
    fold_counts(redis_client)
    assert {key for key in redis_client.scan_iter() if redis_client.ttl(key) < 0} == {
        b"bl1:counted"
    }


def test_a_chart_stacks_its_layers_under_a_round_top(redis_client):
    add_counts(redis_client, {"m@1": busy()})
    series = traffic.series("m", "week")
    _, latency, size = charts(series)
    at = next(at for at, point in enumerate(series["points"]) if point["items"])
    assert latency.marks == ["8 ms", "4 ms", "0"]
    assert [layer.path for layer in latency.layers] == [
        f"M{at} 100.00v-62.50h1v62.50z",
        f"M{at} 37.50v-25.00h1v25.00z",
    ]
    assert latency.tips[at].endswith(": 5 ms compute, 2 ms queue")
    assert size.marks == ["10", "5", "0"]
