"""Pipelines on real web processes, workers and Redis."""

import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from batchline.codecs.oip.schema import SCHEMA, SERVICE
from tests.inference.pipelines.graphs import manifest, output, step
from tests.inference.pipelines.served import (
    add_model,
    add_pipeline,
    manage,
    outcomes,
    ready,
    settled,
    upload,
)
from tests.support.models import config, echo_onnx, python_model, scale_onnx, tensor
from tests.support.processes import free_port, wait_until

FAILS, HELD = 13, 7
PICKY = """
with open({log!r}, "a") as log:
    log.write("".join(f"{{value:g}} " for value in x))
if 13 in x:
    raise ValueError("unlucky")
while 7 in x and os.path.exists({hold!r}):
    time.sleep(0.01)
return {{"z": x + 100}}
"""
ROUTE = """
return {"left": [v if v < 0 else None for v in x], "right": [v if v > 0 else None for v in x]}
"""


def after(name, source, tensor_name="y", **fields):
    return step(name, source, tensorMap={f"{source}.outputs.{tensor_name}": "x"}, **fields)


def signed(*outputs):
    return {"signature": {"inputs": [tensor("x")], "outputs": list(outputs)}}


@pytest.fixture(scope="module")
def site(make_module_stack):
    """`picky` has a worker of its own, so that it can hang while the other models run."""
    site = make_module_stack(start=False, BATCHLINE_ALLOW_CODE=1)
    site.start_redis()
    site.migrate()
    site.start_worker()
    site.start_worker("slow")
    site.grpc_port = free_port()
    site.start_web("--grpc-port", site.grpc_port)
    folder = site.folder
    site.hold, site.seen = folder / "hold", folder / "seen"
    picky = python_model(folder / "picky", PICKY.format(log=str(site.seen), hold=str(site.hold)))
    sides = [tensor(name, optional=True) for name in ("left", "right")]
    one_at_a_time = {"pool": "slow", "batching": {"max_items": 1}}
    ready(
        site,
        add_model(site, "double", scale_onnx(folder / "double", 2)),
        add_model(site, "triple", scale_onnx(folder / "triple", 3)),
        add_model(site, "picky", picky, signed(tensor("z")) | one_at_a_time),
        add_model(site, "route", python_model(folder / "route", ROUTE), signed(*sides)),
    )
    add_pipeline(site, "six", [step("double"), after("triple", "double")], "triple")
    add_pipeline(site, "patient", [step("picky"), after("double", "picky", "z")], "double")
    return site


@pytest.fixture
def held(site):
    """Until this file is deleted, `picky` hangs on the input HELD."""
    site.seen.write_text("")
    site.hold.touch()
    yield site.hold
    site.hold.unlink(missing_ok=True)


def seen(site):
    return site.seen.read_text().split()


def call(site, ref, *xs, **fields):
    return site.predict(ref, *({"x": x} for x in xs), **fields)


def submit(site, ref, *xs, **fields):
    body = {"items": [{"inputs": {"x": x}} for x in xs], **fields}
    response = site.http.post(f"/api/v1/models/{ref}/requests", json=body)
    assert response.status_code == 202, response.text
    return response.headers["Location"]


def fetch(site, location):
    return site.http.get(location, params={"wait": 80})


def test_cli_registers_a_manifest_and_the_reply_names_each_steps_version(site):
    steps = [step("a", model="double", batch={"size": 4}), after("b", "a", model="double@1")]
    file = site.folder / "pipeline.yaml"
    file.write_bytes(manifest([*steps, after("six", "b")], "six"))
    registered = site.cli("register", "nested", file)
    assert (registered.stdout, "`batch` of step a" in registered.stderr) == ("nested@1\n", True)
    response = call(site, "nested", 1, "oops", 2)
    assert outcomes(response) == [{"y": 24}, ("invalid_input", "x"), {"y": 48}]
    assert response.json()["steps"] == {
        "a": "double@1",
        "b": "double@1",
        "six": "six@1",
        "six/double": "double@1",
        "six/triple": "triple@1",
    }


def test_items_of_many_callers_share_batches_and_are_never_crossed(site):
    def totals():
        [stats] = site.http.get("/v2/models/triple/stats").json()["model_stats"]
        return stats["inference_count"], stats["execution_count"]

    requests = [range(start, start + 1 + start % 3) for start in range(1000, 1900, 5)]
    with ThreadPoolExecutor(16) as callers:
        replies = list(callers.map(lambda xs: outcomes(call(site, "six", *xs)), requests))
    assert replies == [[{"y": 6 * x} for x in xs] for xs in requests]
    assert outcomes(call(site, "six", *range(2000))) == [{"y": 6 * x} for x in range(2000)]
    items, batches = totals()
    assert items > 2000 > batches * 4


def test_model_routes_items_by_leaving_outputs_out(site):
    steps = [step("route"), after("double", "route", "left"), after("triple", "route", "right")]
    add_pipeline(site, "routed", steps, output("double", "triple", stepsJoin="any"))
    expected = [{"y": -2}, ("no_output", None), {"y": 3}]
    assert outcomes(call(site, "routed", -1, 0, 1, timeout_ms=86_400_000)) == expected
    assert outcomes(fetch(site, submit(site, "routed", -1, 0, 1))) == expected
    assert call(site, "routed", 0).status_code == 422


@pytest.mark.parametrize("kind", ["inner", "outer", "any"])
@pytest.mark.parametrize("joined", ["output", "triggers"])
def test_join_with_a_slow_branch(site, held, joined, kind):
    steps = [step("double"), step("picky")]
    if joined == "output":
        answer, value = output("double", "picky", stepsJoin=kind, joinWindowMs=50), 2 * HELD
    else:
        triggers = {"triggers": ["double", "picky"], "triggersJoinType": kind, "joinWindowMs": 50}
        steps, answer, value = [*steps, step("triple", **triggers)], "triple", 3 * HELD
    name = add_pipeline(site, f"slow-{joined}-{kind}", steps, answer)
    expected = ("no_output", None) if kind == "inner" else {"y": value}
    assert outcomes(call(site, name, HELD)) == [expected]


@pytest.mark.parametrize("kind", ["inner", "outer"])
def test_join_with_a_failing_branch(site, kind):
    answer = output("double", "picky", stepsJoin=kind)
    name = add_pipeline(site, f"failing-{kind}", [step("double"), step("picky")], answer)
    response = call(site, name, 1, FAILS, 2)
    assert outcomes(response) == [
        {"y": 2, "z": 101},
        ("model_error", "steps.picky"),
        {"y": 4, "z": 102},
    ]
    assert "step picky (picky@1): ValueError: unlucky" in response.text
    assert outcomes(call(site, name, 1, outputs=["z"])) == [{"z": 101}]


def test_slow_item_holds_up_no_other_and_ends_at_its_deadline(site, held):
    assert outcomes(call(site, "patient", 1, HELD, timeout_ms=3000)) == [
        {"y": 202},
        ("deadline_exceeded", "steps.picky"),
    ]


def test_step_off_the_outputs_path_runs_without_holding_the_reply(site, held):
    steps = [step("double"), step("picky"), after("again", "picky", "z", model="picky")]
    add_pipeline(site, "side-step", steps, "double")
    assert outcomes(call(site, "side-step", HELD)) == [{"y": 14}]
    held.unlink()
    wait_until(lambda: "107" in seen(site), "the last step to run")


def test_trace_needs_a_key_for_every_step(site):
    first, failed = call(site, "patient", 1, FAILS, trace=True).json()["results"]
    assert [(v["step"], v["version"], v["inputs"], v["outputs"]) for v in first["trace"]] == [
        ("picky", "picky@1", {"x": 1}, {"z": 101}),
        ("double", "double@1", {"x": 101}, {"y": 202}),
    ]
    times = [visit[moment] for visit in first["trace"] for moment in ("started_ms", "ended_ms")]
    assert times == sorted(times)
    assert [visit["status"] for visit in failed["trace"]] == ["error", "not_run"]
    assert call(site, "double", 1, trace=True).status_code == 400

    key = manage(site, "POST", "keys", name="narrow", models=["patient", "double"]).json()["key"]
    for trace, status in ((False, 200), (True, 403)):
        body = {"items": [{"inputs": {"x": 1}}], "trace": trace}
        headers = {"Authorization": f"Bearer {key}"}
        response = site.http.post("/api/v1/models/patient/predict", json=body, headers=headers)
        assert response.status_code == status


def test_key_is_charged_once_a_request_and_refused_once_revoked(site):
    key = manage(site, "POST", "keys", name="slow", rate=1).json()["key"]

    def status():
        body, headers = {"items": [{"inputs": {"x": 1}}]}, {"Authorization": f"Bearer {key}"}
        return site.http.post("/api/v1/models/six/predict", json=body, headers=headers).status_code

    assert status() == 200
    wait_until(lambda: status() == 429, "the rate to be passed")
    assert manage(site, "DELETE", "keys/slow").is_success
    assert status() == 401


def test_key_cannot_reach_a_model_by_making_it_a_step(site):
    key = manage(site, "POST", "keys", name="own", scope="manage", models=["mine"]).json()["key"]
    refused = upload(site, "mine", "p.yaml", manifest([step("double")], "double"), key=key)
    assert (refused.status_code, "double" in refused.text) == (403, True)


def test_seldons_names_and_the_other_protocols_reach_it(site):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}
    for path, headers in (
        ("models/six.pipeline", {}),
        ("pipelines/six", {}),
        ("models/anything", {"Seldon-Model": "six.pipeline"}),
    ):
        reply = site.http.post(f"/v2/{path}/infer", json=body, headers=headers).json()
        assert reply["outputs"][0]["data"] == [6, 12]
        assert reply["parameters"] == {"step:double": "double@1", "step:triple": "triple@1"}
    assert site.http.get("/v2/models/six.pipeline/ready").status_code == 200
    v1 = site.http.post("/v1/models/six:predict", json={"instances": [1, 2]})
    assert v1.json() == {"predictions": [6, 12]}
    assert v1.headers["Batchline-Steps"] == "double=double@1, triple=triple@1"

    request = SCHEMA.ModelInferRequest(model_name="anything")
    request.inputs.add(name="x", datatype="FP32", shape=[1]).contents.fp32_contents.append(3)
    metadata = [("authorization", f"Bearer {site.key}"), ("seldon-model", "six.pipeline")]
    with grpc.insecure_channel(f"127.0.0.1:{site.grpc_port}", [("grpc.enable_http_proxy", 0)]) as c:
        data = c.unary_unary(f"/{SERVICE}/ModelInfer")(
            request.SerializeToString(), metadata=metadata
        )
    assert SCHEMA.ModelInferResponse.FromString(data).outputs[0].contents.fp32_contents == [18]


def test_graph_and_examples_are_checked_when_it_is_saved(site):
    text = manifest([step("double"), step("triple", "double")], "triple")
    refused = upload(site, "broken", "p.yaml", text)
    assert (refused.status_code, "step triple (triple@1)" in refused.text) == (400, True)
    text = manifest([step("six")], "six")
    for y, status in ((6, "ready"), (7, "failed")):
        examples = {"examples": [{"inputs": {"x": 1}, "outputs": {"y": y}}]}
        version = settled(site, upload(site, "tried", "p.yaml", text, examples))
        assert version["status"] == status
    assert "examples[0].outputs.y: expected 7" in version["error"]
    assert manage(site, "PUT", "models/tried/aliases/staging", version=1).is_success


def test_registry_keeps_what_a_pipeline_needs_and_a_request_keeps_its_versions(site, held):
    sources = [scale_onnx(site.folder / f"times{n}", n) for n in (10, 20)]
    ready(site, add_model(site, "moving", sources[0]))
    ready(
        site,
        add_model(site, "moving", sources[1]),
        add_model(site, "moving", echo_onnx(site.folder / "int", ["INT64"]), config("INT64")),
    )
    add_pipeline(site, "follows", [step("picky"), after("moving", "picky", "z")], "moving")
    add_pipeline(site, "pins", [step("moving@2")], "moving@2")
    for refused, words in (
        (manage(site, "PUT", "models/moving/aliases/live", version=3), ["follows@1", "INT64"]),
        (manage(site, "DELETE", "models/moving/versions/2"), ["pins@1"]),
        (manage(site, "DELETE", "models/moving/aliases/live"), ["follows@1"]),
        (manage(site, "DELETE", "models/moving"), ["follows@1", "pins@1"]),
    ):
        assert refused.status_code == 409
        assert all(word in refused.text for word in words), refused.text

    location = submit(site, "follows", HELD)
    assert manage(site, "PUT", "models/moving/aliases/live", version=2).is_success
    held.unlink()
    stored = fetch(site, location)
    assert (outcomes(stored), stored.json()["steps"]["moving"]) == ([{"y": 1070}], "moving@1")
    assert outcomes(call(site, "follows", HELD)) == [{"y": 2140}]
    for path in ("models/follows", "models/pins", "models/moving"):
        assert manage(site, "DELETE", path).status_code == 204


def test_stored_request_waits_out_a_step_whose_queue_is_small(site):
    small = {"batching": {"max_queued_items": 5}}
    ready(site, add_model(site, "small", scale_onnx(site.folder / "small"), small))
    add_pipeline(site, "squeezed", [step("small")], "small")
    stored = fetch(site, submit(site, "squeezed", *range(100)))
    assert outcomes(stored) == [{"y": 2 * x} for x in range(100)]
    refused = call(site, "squeezed", *range(100))
    assert (refused.status_code, "steps.small" in refused.text) == (413, True)


def test_stored_request_finishes_while_redis_is_too_full_for_new_ones(site, held):
    location = submit(site, "patient", HELD)
    with site.redis_client() as client:
        before = client.config_get("maxmemory")["maxmemory"]
        client.set("ballast", bytes(2**26))

        def is_refused():
            # At first, Redis's buffers hold copies of the ballast.
            client.config_set("maxmemory", int(client.info("memory")["used_memory"] / 0.9))
            return call(site, "six", 1).status_code == 503

        try:
            wait_until(is_refused, "a refusal")
            held.unlink()
            assert outcomes(fetch(site, location)) == [{"y": 214}]
        finally:
            client.config_set("maxmemory", before)
            client.delete("ballast")
    wait_until(lambda: call(site, "six", 1).status_code == 200, "capacity again")


def queued(site):
    return site.http.get("/api/v1/status").json()["queues"]


@pytest.mark.parametrize("how", ["cancelled", "hung up"])
def test_items_that_nobody_waits_for_reach_no_model(site, held, how):
    if how == "cancelled":
        location = submit(site, "patient", HELD, 55)
        wait_until(lambda: seen(site), "the model to start")
        assert not site.http.get("/api/v1/status").json()["problems"]
        assert outcomes(site.http.delete(location)) == [("cancelled", None)] * 2
    else:
        body = {"items": [{"inputs": {"x": x}} for x in (HELD, 55)], "timeout_ms": 600_000}
        with pytest.raises(httpx.ReadTimeout):
            site.http.post("/api/v1/models/patient/predict", json=body, timeout=0.5)
    wait_until(lambda: not queued(site), "the queues to empty")
    held.unlink()
    assert outcomes(call(site, "patient", 1)) == [{"y": 202}]
    assert "55" not in seen(site)


def test_admin_draws_each_step_with_its_figures(site):
    steps = [step("picky"), step("double", triggers=["picky"])]
    add_pipeline(site, "drawn", steps, "double")
    call(site, "drawn", 1, 2, FAILS)
    site.http.get("/metrics")
    page = site.python(
        "from django.contrib.auth.models import User\n"
        "from django.test import Client\n"
        "from registry.models import ModelVersion\n"
        "client = Client(SERVER_NAME='localhost')\n"
        "client.force_login(User.objects.create_superuser('reader'))\n"
        "pk = ModelVersion.objects.get(model__name='drawn').pk\n"
        "print(client.get(f'/admin/registry/modelversion/{pk}/change/').content.decode())"
    )
    boxes = re.findall(r'<g class="step".*?</g>', page, re.DOTALL)
    picky, double = (" ".join(re.sub("<.*?>", "", box).split()) for box in boxes)
    assert re.search(r"picky@1 3 items, [\d,.]+ ms, 1 error$", picky)
    assert re.search(r"double@1 2 items, [\d,.]+ ms, 0 errors$", double)
    assert (page.count('class="edge"'), page.count("stroke-dasharray")) == (4, 1)


def test_stored_request_outlives_its_driver_and_leaves_nothing_behind(site, held):
    location = submit(site, "patient", 1, HELD, FAILS, 2)

    def first_is_stored():
        return site.http.get(location).json()["results"][0]["status"] == "ok"

    wait_until(lambda: first_is_stored() and str(HELD) in seen(site), "a part of it to be done")
    site.web.kill()
    site.start_web("--grpc-port", site.grpc_port)
    held.unlink()
    assert outcomes(fetch(site, location)) == [
        {"y": 202},
        {"y": 214},
        ("model_error", "steps.picky"),
        {"y": 204},
    ]
    assert seen(site).count("1") == 1

    def left():
        with site.redis_client() as client:
            lasting = [key.decode() for key in client.scan_iter() if client.ttl(key) == -1]
            consumers = [name.decode() for name in client.zrange("bl1:consumers", 0, -1)]
        return [name for name in lasting + consumers if re.search("queue|driver|pipelines", name)]

    wait_until(lambda: not left(), lambda: f"these to go: {left()}")
