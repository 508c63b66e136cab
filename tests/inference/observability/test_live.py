"""Real requests, as the management API and the CLI report them."""

import json

import pytest
from click.testing import CliRunner

from batchline.cli import main
from tests.support.probe import RAISES, Probe, finished
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def probe(stack):
    return Probe(stack, "observed", seconds=0.02)


def read(stack, path):
    return stack.http.get(f"/api/v1/{path}", headers=stack.manage_headers)


def cli(stack, *arguments):
    env = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
    result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_each_item_is_counted_and_each_failure_logged_once(stack, probe):
    waited = probe.predict(3, "oops", RAISES).json()["id"]
    location = probe.submit(4, 5, RAISES, "oops")
    finished(stack, location)
    stored = location.rpartition("/")[2]

    def total():
        return read(stack, "models/observed/traffic").json()["total"]

    def failures():
        return json.loads(cli(stack, "failures", "observed", "--json"))

    wait_until(lambda: total()["items"] >= 7 and total()["batch_size"] and len(failures()) >= 4)
    assert [total()[field] for field in ("items", "errors", "failed")] == [7, 4, 2]
    assert total()["compute_ms"] > 1
    # Only one caller waited, and the model sleeps for 20 ms.
    (version,) = read(stack, "models/observed/traffic").json()["by_version"]
    assert version["latency"]["p99_ms"] == version["latency"]["p50_ms"] > 19
    assert sorted((f["request_id"], f["code"], f["indexes"]) for f in failures()) == sorted(
        [
            (waited, "invalid_input", [1]),
            (waited, "model_error", [2]),
            (stored, "model_error", [2]),
            (stored, "invalid_input", [3]),
        ]
    )
    for failure in failures():
        assert (failure["version"], failure["key"]) == (1, "tests")
        assert "cannot take [15]" in failure["message"] or failure["path"] == "x"

    for request, items in ((waited, None), (stored, 4)):
        record = read(stack, f"lookup/{request}").json()
        assert (record["status"], record["items"], len(record["errors"])) == ("done", items, 2)
        assert "cannot take [15]" in cli(stack, "lookup", request)
    assert "Problem: observed: 2 of 7 items failed" in cli(stack, "traffic")
    assert "%" in cli(stack, "traffic", "observed", "--period", "day")
    assert "observed@1" in read(stack, "overview").json()["workers"][0]["loaded"]


def test_a_queued_request_is_pending_and_a_cancelled_one_says_so(stack, probe):
    held = probe.hold()
    try:
        location = probe.submit(3, 4)
        request = location.rpartition("/")[2]
        assert "pending, with 2 of 2 items left" in cli(stack, "lookup", request)
        models = {model["name"]: model for model in read(stack, "overview").json()["models"]}
        assert models["observed"]["queued_items"] == 3
        stack.http.delete(location)
    finally:
        probe.release()
    finished(stack, held)
    (failure,) = read(stack, "models/observed/failures?code=cancelled").json()["results"]
    assert (failure["request_id"], failure["items"]) == (request, 2)
    assert failure["message"] == "the request was cancelled"
