"""Stored requests: submit, poll, cancel, retry."""

import httpx
import pytest

from tests.support.probe import HELD, RAISES, background, finished, results
from tests.support.processes import wait_until


def test_a_poll_shows_pending_items_and_a_long_poll_their_results(stack, probe):
    probe.hold()
    response = probe.post("requests", 3, "a", RAISES)
    location = response.headers["Location"]
    assert response.status_code == 202
    assert response.json() == {"id": location.rpartition("/")[2], "status": "pending"}
    early = stack.http.get(location, params={"wait": 0.05})
    assert early.json()["status"] == "pending"
    assert early.json()["results"][0] == {"id": "0", "status": "pending"}
    assert results(early) == ["pending", "invalid_input", "pending"]
    waiting = background(finished, stack, location)
    probe.release()
    assert waiting.result() == [6, "invalid_input", "model_error"]
    assert stack.http.delete(location).json() == stack.http.get(location).json()


def test_cancelled_items_never_reach_the_model(stack, probe):
    held = probe.hold()
    location = probe.submit(3, 4)
    response = stack.http.delete(location)
    assert (response.status_code, results(response)) == (200, ["cancelled"] * 2)
    assert probe.queued() == 1
    # The first result wins, even over that of an item which is running.
    stack.http.delete(held)
    probe.release()
    assert results(probe.predict(5)) == [10]
    assert probe.seen == [HELD, 5]
    assert finished(stack, held) == ["cancelled"]


def test_a_deadline_counts_time_in_the_queue(stack, probe):
    probe.hold()
    location = probe.submit(3, timeout_ms=100)
    response = probe.predict(4, timeout_ms=300)
    assert (response.status_code, results(response)) == (504, ["deadline_exceeded"])
    assert finished(stack, location) == ["deadline_exceeded"]
    unpolled = probe.submit(5, timeout_ms=1)
    probe.release()
    probe.wait_queued(0)
    assert probe.seen == [HELD]
    assert finished(stack, unpolled) == ["deadline_exceeded"]


def test_the_items_of_a_caller_who_hung_up_never_reach_the_model(probe):
    probe.hold()
    staying = background(probe.predict, 3)
    probe.wait_queued(2)
    with pytest.raises(httpx.ReadTimeout):
        probe.predict(4, timeout=1)
    probe.wait_queued(2)
    probe.release()
    assert results(staying.result()) == [6]
    assert probe.seen == [HELD, 3]


def test_one_idempotency_key_makes_one_request(stack, probe, other_key):
    retry = {"Idempotency-Key": "order-1"}
    attempts = [background(probe.submit, 3, headers=retry) for _ in range(8)]
    [location] = {attempt.result() for attempt in attempts}
    assert finished(stack, location) == [6]
    assert probe.submit(3, headers=retry) == location
    assert probe.seen == [3]
    assert probe.post("requests", 4, headers=retry).json()["error"]["code"] == "conflict"
    assert probe.submit(3, headers=retry | other_key) != location


def test_a_request_belongs_to_its_key(stack, probe, other_key):
    location = probe.hold()
    assert stack.http.get(location, headers=other_key).status_code == 404
    assert stack.http.delete(location, headers=other_key).status_code == 404
    assert stack.http.get("/api/v1/requests/nothing").status_code == 404
    assert stack.http.get(location, params={"wait": "soon"}).status_code == 400
    assert results(stack.http.get(location)) == ["pending"]


def test_waiting_callers_go_ahead_of_stored_requests(stack, probe):
    probe.hold()
    location = probe.submit(*range(100, 100 + 64 * 5))
    waiting = background(probe.predict, 3)
    probe.wait_queued(64 * 5 + 2)
    probe.release()
    assert results(waiting.result()) == [6]
    wait_until(lambda: stack.http.get(location).json()["status"] == "done")
    assert probe.calls[1] == [3]
