"""What a kept home holds. When a release stores a new kind of thing, add one here."""

import json
import re

from tests.inference.pipelines.graphs import manifest, step
from tests.support import models
from tests.support.processes import wait_until

HOOKS = "https://hooks.example.com/batchline"
# They change by themselves, or with the workers that run.
_PASSING = ("last_used_at", "warning")


def items(*inputs):
    return {"items": [{"id": f"item-{at}", "inputs": item} for at, item in enumerate(inputs)]}


_FLOWERS = {"measurements": [5.1, 3.5, 1.4, 0.2]}, {"measurements": [7.7, 3.0, 6.1, 2.3]}
_ECHOED = {"string": "grüß dich", "int64": 2**62 + 1, "bool": True}
CALLS = {
    "iris-demo": items(*_FLOWERS) | {"outputs": ["label"]},
    "scale": items({"x": [1, 2]}, {"x": "oops"}, {"x": [0.5]}),
    "scale@old": items({"x": [3]}),
    "echo": items(_ECHOED),
    "twice": items({"x": [1, 2]}, {"x": [4]}),
    # Large enough for a Redis key of its own.
    "sum": items({"x": [1] * 17_000}),
}


def fill(stack):
    """Use the release through its commands and routes, stop it, and return what it answered."""
    up = stack.start_up("--demo")
    record = {"password": re.search(r"Password: +(\S+)", up.log)[1]}
    record["keys"] = {"predict": stack.key, "manage": stack.manage_key} | make_keys(stack)
    make_models(stack)
    finished = [submit(stack, ref, body) for ref, body in CALLS.items()]
    record["finished"] = {path: result(stack, path) for path in finished}
    replies = [without_id(reply) for reply in record["finished"].values()]
    make_releases(stack)
    job = start_job(stack)
    output = job_output(stack, job)
    up.terminate()

    up = stack.start_up("--workers", 0)
    record["jobs"] = {job: output, start_job(stack): output}
    # The same calls again, so the right answers are known.
    queued = [submit(stack, ref, body) for ref, body in CALLS.items()]
    record["queued"] = dict(zip(queued, replies, strict=True))
    cancelled = submit(stack, "scale", items({"x": [9]}))
    record["finished"][cancelled] = stack.http.delete(cancelled).json()
    retried = {"ref": "scale", "body": items({"x": [7]}), "key": "order-17"}
    record["retried"] = retried | {"location": submit(stack, **retried)}
    record["registry"] = read_registry(stack)
    model = models.scale_onnx(stack.folder / "late", 5, [-1])
    stack.cli("register", "late", model, "--timeout", 0, check=False)
    record["pending"] = ["/api/v1/models/late/versions/1"]
    assert get(stack, record["pending"][0])["status"] == "pending"
    up.terminate()
    return record


def make_keys(stack):
    def create(*options):
        return stack.cli("key", "create", *options).stdout.strip()

    keys = {
        "scale only": create("shop", "--model", "scale", "--rate", 500, "--expires", "2100-01-01"),
        "signing": create("signer", "--signing", "--model", "scale"),
        "revoked": create("lost"),
    }
    stack.cli("key", "revoke", "lost")
    return keys


def make_models(stack):
    folder = stack.folder
    for factor, alias in ((2, "old"), (3, "live"), (4, "live")):
        example = {"inputs": {"x": [1]}, "outputs": {"y": [factor]}}
        config = {"examples": [example], "batching": {"max_items": 8}}
        stack.register("scale", models.scale_onnx(folder, factor, [-1]), config, alias=alias)
    stack.cli("alias", "rollback", "scale", "live")
    stack.cli("alias", "set", "scale", "gone", 3)
    manage = {"headers": stack.manage_headers}
    stack.http.delete("/api/v1/models/scale/aliases/gone", **manage).raise_for_status()
    described = {"description": "Multiplies by a factor"}
    stack.http.patch("/api/v1/models/scale", json=described, **manage).raise_for_status()

    stack.register("echo", models.echo_onnx(folder, ("STRING", "INT64", "BOOL")))
    summed = {"inputs": [models.tensor("x", shape=[-1])], "outputs": [models.tensor("y")]}
    code = models.python_model(folder / "sum", 'return {"y": x.sum(axis=1)}')
    stack.register("sum", code, {"signature": summed}, trust_code=True)
    steps = [
        step("scale"),
        step("again", "scale", model="scale@old", tensorMap={"scale.outputs.y": "x"}),
    ]
    (folder / "pipeline.yaml").write_bytes(manifest(steps, "again"))
    stack.register("twice", folder / "pipeline.yaml")
    (folder / "wrong.yaml").write_text("examples: [{inputs: {x: 1}, outputs: {y: 0}}]")
    wrong = "wrong", models.scale_onnx(folder), "--config", folder / "wrong.yaml"
    assert "failed" in stack.cli("register", *wrong, check=False).stderr


def make_releases(stack):
    def send(method, path, **body):
        path = f"/api/v1/{path}"
        stack.http.request(method, path, json=body, headers=stack.manage_headers).raise_for_status()

    send("PATCH", "models/scale", tags={"team": "search"})
    send("PATCH", "models/scale/versions/2", tags={"run": "17"}, parent="scale@1")
    for kind in ("canary", "shadow"):
        send("PUT", f"models/scale/aliases/with-{kind}", version=1)
        send("PUT", f"models/scale/aliases/with-{kind}/{kind}", version=3, percent=20)
    send("POST", "models/scale/aliases/old/protect")
    assert "await" in stack.cli("alias", "set", "scale", "old", 2, check=False).stderr
    # For a model that does not exist, so that it is never called.
    send("POST", "webhooks", name="chat", url=HOOKS, models=["none"])


def start_job(stack):
    rows = {"file": ("rows.jsonl", b'{"x": [1, 2]}\n{"x": "oops"}\n')}
    reply = stack.http.post("/api/v1/jobs", data={"model": "scale"}, files=rows)
    return reply.raise_for_status().headers["Location"]


def job_output(stack, location):
    wait_until(lambda: stack.http.get(location).json()["status"] not in ("pending", "running"))
    lines = stack.http.get(f"{location}/output").raise_for_status().text.splitlines()
    return [json.loads(line) for line in lines]


def read_registry(stack):
    paths = ["/api/v1/keys", "/api/v1/keys?revoked=true", "/api/v1/webhooks"]
    paths += [f"/api/v1/models/scale/aliases/with-{kind}/{kind}" for kind in ("canary", "shadow")]
    for model in get(stack, "/api/v1/models")["results"]:
        base = f"/api/v1/models/{model['name']}"
        paths += [base, f"{base}/aliases", f"{base}/moves"]
        versions = get(stack, f"{base}/versions")["results"]
        paths += [f"{base}/versions/{version['version']}" for version in versions]
    return {path: get(stack, path) for path in paths}


def get(stack, path):
    reply = stack.http.get(path, headers=stack.manage_headers).raise_for_status()
    return reply.json(object_hook=lambda d: {k: v for k, v in d.items() if k not in _PASSING})


def submit(stack, ref, body, key=None):
    headers = {"Idempotency-Key": key} if key else {}
    reply = stack.http.post(f"/api/v1/models/{ref}/requests", json=body, headers=headers)
    return reply.raise_for_status().headers["Location"]


def result(stack, location):
    reply = stack.http.get(location, params={"wait": 80}).json()
    assert reply.get("status") == "done", reply
    return reply


def without_id(reply):
    return {name: value for name, value in reply.items() if name != "id"}
