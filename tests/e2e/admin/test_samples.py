"""Every version shows a request that works: in its API docs, in Try it and in the snippets."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from onnx.helper import make_node
from playwright.sync_api import expect

from tests.inference.pipelines.graphs import step
from tests.inference.pipelines.served import add_model, add_pipeline, manage, ready
from tests.support import generation, models
from tests.support.models import edge, tensor

# It really reads each input, and refuses what a model that was trained on them would.
_MIXED = """
import datetime, io
from PIL import Image
sizes = [Image.open(io.BytesIO(image)).width for image in inputs["image"]]
years = [datetime.datetime.fromisoformat(str(day)).year for day in inputs["day"]]
codes = [["red", "white"].index(colour) for colour in inputs["colour"]]
return {"y": [float(len(text.split()[0])) for text in inputs["text"]]}
"""
_INPUTS = [
    tensor("image", "BYTES"),
    tensor("text", "STRING"),
    tensor("day", "DATETIME"),
    tensor("colour", "STRING", categories=["red", "white"]),
    tensor("acidity", min=0.001, max=0.002),
    tensor("vintage", "INT16", [-1], min=1900),
]
_COLUMNS = ["alcohol", {"name": "colour", "categories": ["red", "white"]}, "sugar", "pH"]
KINDS = ["vector", "table", "photo", "mixed", "example", "letters", "chain", "photo-chain"]


@pytest.fixture(scope="module")
def sampled(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    linear = models.linear_onnx(folder / "linear")
    nodes = [make_node("ReduceMean", ["pixels", "axes"], ["logits"], keepdims=0)]
    ends = [edge("pixels", shape=["batch", 3, 4, 4])], [edge("logits", shape=["batch", 3])]
    photo = models.save_onnx(folder / "photo", models.onnx_graph(nodes, *ends, {"axes": [2, 3]}))
    options = {"labels": ["r", "g", "b"], "mean": [0], "std": [1]}
    letters = Path(generation.__file__).with_name("letters.py").read_bytes()
    sources = {
        "vector": (linear, None),
        "table": (linear, {"translator": {"name": "table", "options": {"columns": _COLUMNS}}}),
        "photo": (photo, {"translator": {"name": "image-classification", "options": options}}),
        "mixed": (
            models.python_model(folder / "mixed", _MIXED),
            {"signature": {"inputs": _INPUTS, "outputs": [tensor("y")]}},
        ),
        "example": (linear, {"examples": [{"inputs": {"x": [7, 7, 7, 7]}}]}),
        "letters": (models.write_files(folder / "letters", {"model.py": letters}), None),
    }
    ready(stack, *(add_model(stack, f"sample-{kind}", *given) for kind, given in sources.items()))
    steps = [step("table", model="sample-table"), step("example", model="sample-example")]
    add_pipeline(stack, "sample-chain", steps, "table")
    add_pipeline(stack, "sample-photo-chain", [step("photo", model="sample-photo")], "photo")


def body_in_docs(stack, name, **options):
    document = stack.http.get(f"/api/v1/models/{name}/openapi.json", **options).json()
    return document["components"]["examples"]["example-1"]["value"]


def run(page):
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#result:is(.answered, .failed)")).to_be_visible()
    return page.locator("#result")


@pytest.mark.parametrize("kind", KINDS)
def test_the_docs_and_the_snippet_show_one_request_and_it_works(stack, sampled, page, kind):
    name = f"sample-{kind}"
    body = body_in_docs(stack, name)
    reply = stack.http.post(f"/api/v1/models/{name}/predict", json=body)
    assert (reply.status_code, reply.json()["errors"]) == (200, 0), reply.text

    page.goto(f"/admin/try/{name}/?example=1")
    first = page.locator("#curl").text_content()
    expect(run(page)).to_have_class("answered")
    assert page.locator("#curl").text_content() == first
    sent = re.search(r"-d '(.*)'", first)[1]
    assert json.loads(sent) == body


def test_the_snippets_of_an_image_run_as_they_are(stack, sampled, page):
    page.goto("/admin/try/sample-mixed/")
    env = {"PATH": os.environ["PATH"], "BATCHLINE_API_KEY": stack.key}
    env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    for command, id in ((["sh", "-c"], "curl"), ([sys.executable, "-c"], "python")):
        code = page.locator(f"#{id}").text_content()
        done = subprocess.run([*command, code], env=env, capture_output=True, text=True)
        assert re.search("[\"']y[\"']:", done.stdout), done.stderr


def test_a_step_s_example_is_shown_only_to_who_may_use_the_step(stack, sampled):
    key = manage(stack, "POST", "keys", name="sample-chain", models=["sample-chain"]).json()["key"]
    headers = {"Authorization": f"Bearer {key}"}
    assert body_in_docs(stack, "sample-chain")["items"][0]["inputs"]["x"] == [7] * 4
    body = body_in_docs(stack, "sample-chain", headers=headers)
    assert body["items"][0]["inputs"]["x"] != [7] * 4
    reply = stack.http.post("/api/v1/models/sample-chain/predict", json=body, headers=headers)
    assert reply.json()["errors"] == 0


def test_execute_in_the_api_docs_gets_an_answer(stack, sampled, page):
    page.goto("/api/docs/?model=sample-vector")
    page.get_by_role("button", name="Authorize").first.click()
    page.locator(".modal-ux input").fill(stack.key)
    page.locator(".modal-ux").get_by_role("button", name="Apply credentials").click()
    page.locator(".modal-ux .btn-done").click()
    page.get_by_text("/api/v1/models/sample-vector/predict", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    with page.expect_response("**/predict") as executed:
        page.get_by_role("button", name="Execute").click()
    assert executed.value.json()["results"][0]["status"] == "ok"
    assert "timeout_ms" not in executed.value.request.post_data


def test_a_pasted_row_fills_the_form(sampled, page):
    page.goto("/admin/try/sample-table/?example=none")
    expect(page.get_by_label("colour")).to_have_attribute("placeholder", "red")
    page.get_by_label("Paste a row").fill("13;white")
    expect(page.locator("#row-note")).to_contain_text("expected 4 cells, got 2")
    page.get_by_label("Paste a row").fill("id;pH;Colour;sugar;alcohol\n17;4;white;3;1,5")
    expect(page.get_by_label("alcohol")).to_have_value("1.5")
    for value in models.linear([1.5, 1, 3, 4]):
        expect(run(page)).to_contain_text(f"{value:g}")


def test_a_run_says_why_it_waits(stack, sampled, page):
    name = "sample-unserved"
    ready(stack, add_model(stack, name, models.linear_onnx(stack.folder / name)))
    assert manage(stack, "DELETE", f"models/{name}/aliases/live").status_code == 204
    assert manage(stack, "PATCH", f"models/{name}/versions/1", config={"pool": "none"}).is_success
    page.goto(f"/admin/try/{name}@1/")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#waiting")).to_contain_text("no worker of the pool 'none' is running")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#waiting")).to_be_hidden()
    # Only a worker drops the cancelled item, and other tests expect empty queues.
    assert manage(stack, "PATCH", f"models/{name}/versions/1", config={"pool": None}).is_success
