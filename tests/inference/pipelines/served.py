"""Registering through the management API, which costs no process of its own."""

import json

from tests.inference.pipelines.graphs import manifest
from tests.support.processes import wait_until


def upload(stack, name, file_name, content, config=None, key=None, **fields):
    return stack.http.post(
        f"/api/v1/models/{name}/versions",
        files={"file": (file_name, content)},
        data={"config": json.dumps(config or {}), **fields},
        headers={"Authorization": f"Bearer {key or stack.manage_key}"},
    )


def settled(stack, accepted):
    """The version that an upload made, once it is ready or has failed."""
    assert accepted.status_code == 202, accepted.text

    def look():
        version = stack.http.get(accepted.headers["Location"], headers=stack.manage_headers).json()
        return version["status"] != "pending" and version

    return wait_until(look, "the version to be tried")


def ready(stack, *accepted):
    for each in accepted:
        version = settled(stack, each)
        assert version["status"] == "ready", version["error"]


def add_model(stack, name, source, config=None):
    """`source` is a file, or the folder of a model.py. Returns what `ready` takes."""
    file = source / "model.py" if source.is_dir() else source
    trust = json.dumps(source.is_dir())
    return upload(stack, name, file.name, file.read_bytes(), config, trust_code=trust)


def add_pipeline(stack, name, steps, answer, config=None):
    ready(stack, upload(stack, name, "pipeline.yaml", manifest(steps, answer), config))
    return name


def manage(stack, method, path, **body):
    url = f"/api/v1/{path}"
    return stack.http.request(method, url, json=body or None, headers=stack.manage_headers)


def outcomes(response):
    """For each item, its outputs or else its error's code and path."""
    return [
        result["outputs"]
        if result["status"] == "ok"
        else (result["error"]["code"], result["error"].get("path"))
        for result in response.json()["results"]
    ]
