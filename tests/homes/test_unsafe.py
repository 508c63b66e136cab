"""Stored versions that leaked or answered wrongly are made safe, and the others serve as before."""

import pytest

from tests.homes.contents import get
from tests.homes.test_homes import unpack
from tests.support.probe import results
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    stack = unpack("unsafe/0.2.0", tmp_path_factory.mktemp("home"))
    try:
        stack.start_up()
        yield stack
    finally:
        stack.close()


def version_of(home, name):
    return get(home, f"/api/v1/models/{name}/versions/1")


def test_what_is_untested_runs_alone_from_its_first_call(home):
    assert results(home.predict("sorts", {"x": 300}, {"x": 200})) == [300, 200]
    assert results(home.predict("centres", {"x": 1}, {"x": 9})) == [0, 0]
    wait_until(lambda: "affect each other" in version_of(home, "centres")["runs_alone"])


def test_what_can_be_tested_batches_again(home):
    assert version_of(home, "doubles")["runs_alone"]
    assert results(home.predict("doubles", {"x": 1})) == [2]
    wait_until(lambda: not version_of(home, "doubles")["runs_alone"])


def test_only_code_keeps_keys_apart(home):
    assert "across_keys" in version_of(home, "fills")["keys_apart"]
    plain = version_of(home, "scales")
    assert (plain["keys_apart"], plain["runs_alone"]) == (None, None)
    assert results(home.predict("scales", {"x": 1}, {"x": 3})) == [2, 6]


def test_time_steps_are_not_split_into_items(home):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3, 1], "data": [1, 2, 3]}]}
    reply = home.http.post("/v2/models/sums/infer", json=body)
    assert (reply.status_code, "`batchifier: none`" in reply.text) == (400, True)
    assert results(home.predict("sums", {"x": [1]}, {"x": [2]})) == [[1], [2]]


def test_an_input_that_was_inferred_too_narrow_fails_with_the_cure(home):
    (result,) = home.predict("lasts", {"x": 1700000000.5, "end": 1700000030.5}).json()["results"]
    assert "register the model again" in result["error"]["message"]
