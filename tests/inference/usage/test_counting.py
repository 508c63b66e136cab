"""What real workers count for a key."""

import batchline
from tests.inference.pipelines.graphs import step
from tests.inference.pipelines.served import add_pipeline, manage
from tests.support.generation import register_letters
from tests.support.probe import Probe, finished
from tests.support.processes import wait_until


def test_every_kind_of_call_counts_for_its_key(stack):
    probe = Probe(stack, "used", seconds=0.05)
    add_pipeline(stack, "used-chain", [step("used")], "used")
    register_letters(stack, "used-letters")
    client = batchline.Client(stack.url, stack.manage_key)

    def use(model, items):
        def counted():
            mine = [each for each in client.usage(model)["keys"] if each["key"] == "tests"]
            return mine and mine[0]["items"] >= items and mine[0]

        return wait_until(counted, "the use to be counted")

    probe.predict(3, 4, "invalid")
    finished(stack, probe.submit(5, 6, 7))
    stack.predict("used-chain", {"x": 8})
    rows = {"file": ("rows.csv", "x\n3\n4\n5\n6\n")}
    job = stack.http.post("/api/v1/jobs", data={"model": "used"}, files=rows).headers["Location"]
    wait_until(lambda: stack.http.get(job).json()["ended_at"], "the job")
    stack.http.delete(job)
    counted = use("used", 10)
    assert counted["items"] == 10
    assert counted["compute_seconds"] >= 4 * 0.05

    stack.predict("used-letters", {"prompt": "a"}, parameters={"max_new_tokens": 3})
    counted = use("used-letters", 1)
    assert (counted["items"], counted["compute_seconds"] > 0) == (1, True)

    def latency():
        return manage(stack, "GET", "models/used-chain/traffic").json()["total"]["latency"]

    assert wait_until(lambda: latency()["p50_ms"]) > 47
