"""Schemathesis finds no 500, and no reply that differs from the schema."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from drf_spectacular.validation import validate_schema
from jsonschema import Draft202012Validator

from batchline.core.data.tensors import DTYPES
from tests.inference.openapi.rows import make_rows
from tests.support.generation import register_letters
from tests.support.models import python_model, tensor

CHECKS = "no_500,status_code_conformance,content_type_conformance,response_schema_conformance"
QUICK = ["--phases", "examples,fuzzing", "--max-examples", "3", "--no-shrink"]
LONG = ["--phases", "examples,coverage,fuzzing", "--max-examples", "12", "--no-shrink"]
EFFORTS = [
    pytest.param(QUICK, id="quick"),
    pytest.param(LONG, id="long", marks=[pytest.mark.heavy, pytest.mark.timeout(1800)]),
]
EXAMPLE = {"inputs": {"row": [1, 2]}, "outputs": {"row": [1, 2]}, "parameters": {"k": 2}}


@pytest.fixture(scope="module")
def fuzzed(make_module_stack):
    """A stack of its own, since the run deletes things. It may call no URL."""
    stack = make_module_stack()
    stack.values = make_rows(stack, "kept", "spare")
    tensors = [
        tensor("row", "FP32", [2], min=0, max=10),
        tensor("grid", "INT8", [-1, 2], optional=True),
        *(tensor(datatype.lower(), datatype, optional=True) for datatype in DTYPES),
    ]
    parameters = [
        {"name": "k", "type": "integer", "min": 1, "default": 1},
        {"name": "mode", "type": "string", "choices": ["a", "b"], "description": "<b>"},
        *({"name": kind, "type": kind} for kind in ("boolean", "number", "strings")),
    ]
    signature = {"inputs": tensors, "outputs": tensors, "parameters": parameters}
    source = python_model(stack.folder / "echo", "return dict(inputs)")
    stack.register("echo", source, {"signature": signature, "examples": [EXAMPLE]}, True)
    return stack


def fuzz(stack, path, values, checks, options):
    command = [Path(sys.executable).with_name("schemathesis"), "run", stack.url + path]
    command += ["--url", stack.url, "-H", f"Authorization: Bearer {stack.manage_key}"]
    command += ["--seed", "8", "--generation-database", "none", "--max-redirects", "0"]
    command += ["--checks", checks, "--suppress-health-check", "all", "--warnings", "off"]
    env = os.environ | {
        "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")),
        "FUZZ_VALUES": json.dumps(values),
        "NO_PROXY": "127.0.0.1",
    }
    (statuses := stack.folder / "statuses.txt").write_text("")
    run = subprocess.run(
        command + options, env=env, cwd=stack.folder, capture_output=True, text=True
    )
    (stack.folder / "schemathesis.txt").write_text(run.stdout)
    if run.returncode:
        pytest.fail(run.stdout[-20_000:] + run.stderr[-2000:], pytrace=False)
    # A run that lost its key or its model would find nothing.
    assert stack.http.get("/api/v1/models/kept", headers=stack.manage_headers).status_code == 200
    calls = [line.split(" ", 1) for line in statuses.read_text().splitlines()]
    succeeded = {route for status, route in calls if status.startswith("2")}
    assert len(succeeded) > len({route for _, route in calls}) / 3


def test_a_versions_schema_has_its_own_inputs_and_examples(fuzzed):
    document = fuzzed.http.get("/api/v1/models/echo@1/openapi.json").json()
    validate_schema(document)
    inputs = document["components"]["schemas"]["Inputs"]
    assert inputs["required"] == ["row"]
    assert inputs["properties"]["row"]["items"] == {"type": "number", "minimum": 0, "maximum": 10}
    examples = document["components"]["examples"]
    path = next(iter(document["paths"]))
    assert path == "/api/v1/models/echo@1/predict"
    reply = fuzzed.http.post(path, json=examples["example-1"]["value"]).json()
    assert reply["results"] == examples["reply-1"]["value"]["results"]
    assert fuzzed.http.get("/api/schema/", params={"model": "echo@1"}).json() == document


def test_requests_that_succeed_and_their_replies_fit_the_whole_schema(fuzzed):
    """Schemathesis cannot guess a model's inputs from this schema, so it never sees these."""
    document = fuzzed.http.get("/api/schema/").json()
    letters = register_letters(fuzzed, "letters")
    items, tensor = {"items": [{"inputs": {"x": 1}}]}, {"name": "x", "datatype": "FP32"}
    asked = {"model": letters, "max_tokens": 2}
    bodies = {
        "/api/v1/models/{ref}/predict": items,
        "/api/v1/models/{ref}/validate": items,
        "/api/v1/models/{ref}/requests": items,
        "/v2/models/{ref}/infer": {"inputs": [tensor | {"shape": [1], "data": [1]}]},
        "/v2/models/{ref}/generate": {"text_input": "a$"},
        "/v1/models/{ref}:predict": {"instances": [1]},
        "/v1/completions": asked | {"prompt": "a"},
        "/v1/chat/completions": asked | {"messages": [{"role": "user", "content": "a"}]},
        "/v1/responses": {"model": letters, "input": "a$"},
    }
    for path, body in bodies.items():
        reply = fuzzed.http.post(path.format(ref=letters if "gen" in path else "kept"), json=body)
        operation = document["paths"][path]["post"]
        answer = operation["responses"][str(reply.status_code)]
        for message, value in ((operation["requestBody"], body), (answer, reply.json())):
            schema = message["content"]["application/json"]["schema"]
            Draft202012Validator(document | schema).validate(value)


@pytest.mark.parametrize("effort", EFFORTS)
def test_a_version_takes_and_gives_what_its_schema_says(fuzzed, effort):
    checks = f"{CHECKS},items_fit_as_the_schema_says"
    body = {"items": [{"inputs": EXAMPLE["inputs"]}]}
    made = fuzzed.http.post(
        "/api/v1/models/echo/requests", json=body, headers=fuzzed.manage_headers
    )
    values = {"model": "echo", "id": made.json()["id"]}
    fuzz(fuzzed, "/api/v1/models/echo/openapi.json", [values, values], checks, effort)


@pytest.mark.parametrize("effort", EFFORTS)
def test_the_whole_api_answers_as_its_schema_says(fuzzed, effort):
    fuzz(fuzzed, "/api/schema/", fuzzed.values, CHECKS, effort)
