"""Tests the failure log's limits, and the look-up of a request."""

import pytest

from batchline.core.errors import InvalidInput, ModelError, NotFound
from batchline.store.telemetry.failure_log import FailureBuffer, add_failures
from inference.observability.failed_items import look_up, recent_failures

pytestmark = pytest.mark.django_db


def log(client, *requests):
    noted = FailureBuffer()
    for request, version, errors in requests:
        noted.note(request, version, "someone", errors)
    taken = noted.take()
    add_failures(client, taken)
    return taken


def test_a_flood_is_cut_before_redis_and_pushes_out_no_other_fault(redis_client):
    log(redis_client, ("rare", "m@1", {0: ModelError("out of memory")}))
    for wave in range(3):
        flood = [(f"w{wave}n{n}", "m@1", {0: InvalidInput("no", "x")}) for n in range(1000)]
        assert len(log(redis_client, *flood)) == 100
    failures = recent_failures(limit=500)
    assert [f["request_id"] for f in failures] == [
        *(f"w2n{n}" for n in range(999, 899, -1)),
        "rare",
    ]
    assert [f["message"] for f in recent_failures(code="model_error")] == ["out of memory"]


def test_the_log_is_bounded_over_all_models_and_expires(redis_client):
    for n in range(230):
        log(redis_client, (f"r{n}", f"m{n:03}@1", {0: ModelError("no")}))
    assert len(redis_client.keys("bl1:failures:*")) == redis_client.zcard("bl1:failing") == 200
    assert all(redis_client.ttl(key) > 0 for key in redis_client.scan_iter("bl1:fail*"))
    assert look_up("r229")["model"] == "m229"
    with pytest.raises(NotFound):
        look_up("r0")


def test_a_requests_items_are_grouped_by_code_and_any_text_is_kept_short(redis_client):
    errors = {n: InvalidInput(f"bad {n}", "x") for n in range(40, 0, -1)}
    log(redis_client, ("abc", "m@3", errors | {0: ModelError("\ud800\0" + "€" * 10_000)}))
    faults = {fault["code"]: fault for fault in look_up("abc")["errors"]}
    assert faults["invalid_input"] == {
        "code": "invalid_input",
        "message": "bad 1",
        "path": "x",
        "items": 40,
        "indexes": list(range(1, 11)),
    }
    assert faults["model_error"]["message"].startswith("?\0€€")
    assert len(faults["model_error"]["message"]) < 500


@pytest.mark.parametrize("request_id", ["ab", "m", "", "abc:watchers", "é", "a" * 10_000])
def test_only_a_whole_id_is_found(redis_client, request_id):
    log(redis_client, ("abc", "m@1", {0: ModelError("no")}))
    with pytest.raises(NotFound):
        look_up(request_id)
