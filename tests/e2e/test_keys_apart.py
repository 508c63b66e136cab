"""No key's items reach another key's result through a batch."""

import numpy as np
import pytest
from onnx import helper

from tests.support import models
from tests.support.probe import Probe, background, finished, results
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def site(make_module_stack):
    return make_module_stack(BATCHLINE_ALLOW_CODE=1)


def version_of(site, name):
    return site.http.get(f"/api/v1/models/{name}/versions/1", headers=site.manage_headers).json()


def edit(site, name, **config):
    path = f"/api/v1/models/{name}/versions/1"
    reply = site.http.patch(path, json={"config": config}, headers=site.manage_headers)
    assert reply.status_code == 200, reply.text


def calls_of_two_keys(probe, stored=False):
    """The model's calls for the items 100 and 102 of one key, and 101 and 103 of another."""
    probe.forget()
    probe.hold()
    replies = []
    for value in range(100, 104):
        headers = probe.stack.manage_headers if value % 2 else None
        replies.append(
            background(probe.submit if stored else probe.predict, value, headers=headers)
        )
        probe.wait_queued(value - 98)
    probe.release()
    if stored:
        probe.wait_queued(0)
        assert finished(probe.stack, replies[0].result()) == [200]
    else:
        assert [results(reply.result()) for reply in replies] == [[200], [202], [204], [206]]
    return probe.calls[1:]


@pytest.mark.parametrize("seconds", [0, 0.1])
@pytest.mark.parametrize("stored", [False, True])
def test_a_python_version_batches_each_key_by_itself(site, stored, seconds):
    probe = Probe(site, f"apart-{stored:d}-{seconds * 10:.0f}", seconds)
    assert "across_keys" in version_of(site, probe.name)["keys_apart"]
    assert calls_of_two_keys(probe, stored) == [[100, 102], [101, 103]]


def test_its_owner_can_let_keys_share_without_a_new_version(site):
    probe = Probe(site, "together")
    edit(site, "together", batching={"across_keys": True})
    assert version_of(site, "together")["keys_apart"] is None
    wait_until(lambda: calls_of_two_keys(probe) == [[100, 101, 102, 103]])


def test_time_steps_are_not_taken_for_items(site, tmp_path):
    nodes = [helper.make_node("CumSum", ["x", "axis"], ["y"])]
    edges = [models.edge("x", shape=["time", 1])], [models.edge("y", shape=["time", 1])]
    file = models.save_onnx(tmp_path, models.onnx_graph(nodes, *edges, {"axis": np.int64(0)}))
    site.register("guessed", file)
    site.register("declared", file, {"batchifier": "none"})
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3, 1], "data": [1, 2, 3]}]}
    refused = site.http.post("/v2/models/guessed/infer", json=body)
    assert (refused.status_code, "`batchifier: none`" in refused.text) == (400, True)
    reply = site.http.post("/v2/models/declared/infer", json=body)
    assert reply.json()["outputs"][0]["data"] == [1, 3, 6]


@pytest.mark.parametrize(
    ("name", "result", "alone"), [("sorts", "np.sort(days)", True), ("keeps", "days", False)]
)
def test_an_untested_version_runs_alone_until_examples_test_it(site, tmp_path, name, result, alone):
    predict = f"""
        days = np.array(list(inputs["day"]), "datetime64[D]").astype(int)
        print(len(days), file=open({str(tmp_path / "sizes")!r}, "w"))
        return {{"y": {result}}}
    """
    signature = {
        "inputs": [models.tensor("day", "STRING")],
        "outputs": [models.tensor("y", "INT64")],
    }
    site.register(
        name, models.python_model(tmp_path / "m", predict), {"signature": signature}, True
    )
    days = [{"day": "1970-01-09"}, {"day": "1970-01-03"}]

    def largest_batch():
        assert results(site.predict(name, *days)) == [8, 2]
        return int((tmp_path / "sizes").read_text())

    assert "untested" in version_of(site, name)["runs_alone"]
    assert largest_batch() == 1

    edit(site, name, examples=[{"inputs": day} for day in days])
    wait_until(lambda: "untested" not in (version_of(site, name)["runs_alone"] or ""))
    assert ("affect each other" in (version_of(site, name)["runs_alone"] or "")) == alone
    wait_until(lambda: largest_batch() == (1 if alone else 2))
