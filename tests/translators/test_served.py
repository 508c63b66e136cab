"""Translators and device failures, through a real worker."""

import base64
import io
import re

import numpy as np
from onnx.helper import make_node
from PIL import Image

from tests.support.models import config, edge, onnx_graph, python_model, save_onnx, write_files


def png(colour, size=(9, 5)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def outputs_of(reply, name):
    return [
        r["outputs"][name] if "outputs" in r else r["error"]["code"]
        for r in reply.json()["results"]
    ]


def test_photo_as_base64_upload_or_raw_body(stack, tmp_path):
    nodes = [make_node("ReduceMean", ["pixels", "axes"], ["logits"], keepdims=0)]
    ends = [edge("pixels", shape=["batch", 3, 4, 4])], [edge("logits", shape=["batch", 3])]
    save_onnx(tmp_path, onnx_graph(nodes, *ends, {"axes": [2, 3]}))
    write_files(tmp_path, {"labels.txt": "red\ngreen\nblue\n"})
    translator = {"name": "image-classification", "options": {"top_k": 1, "mean": [0], "std": [1]}}
    stack.register("colours", tmp_path, {"translator": translator})

    files = [png("blue"), png("red")[:50], png("green", (2, 70))]
    expected = [["blue"], "invalid_input", ["green"]]
    items = [{"image": {"b64": base64.b64encode(file).decode()}} for file in files]
    assert outputs_of(stack.predict("colours", *items), "labels") == expected
    path = "/api/v1/models/colours/predict"
    uploads = [("image", (f"{n}.png", file, "image/png")) for n, file in enumerate(files)]
    assert outputs_of(stack.http.post(path, files=uploads), "labels") == expected
    raw = stack.http.post(path, content=files[0], headers={"Content-Type": "image/png"})
    assert outputs_of(raw, "labels") == [["blue"]]


def test_onnx_model_with_a_tokenizer_is_padded_without_being_asked(stack, tmp_path):
    nodes = [make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])]
    inputs = [edge(name, "INT64", ["batch", "n"]) for name in ("input_ids", "attention_mask")]
    outputs = [edge("last_hidden_state", shape=["batch", "n", 5])]
    save_onnx(tmp_path, onnx_graph(nodes, inputs, outputs, {"table": np.eye(5, dtype="float32")}))
    write_files(
        tmp_path, {"vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\nhi", "tokenizer_config.json": "{}"}
    )
    translator = {"name": "text-embedding", "options": {"pooling": "mean"}}
    stack.register("bag", tmp_path, {"translator": translator})
    reply = stack.predict("bag", {"text": "Hi hi"}, {"text": ""})
    assert outputs_of(reply, "embedding") == [[0, 0, 0.25, 0.25, 0.5], [0, 0, 0.5, 0.5, 0]]
    version = stack.http.get("/api/v1/models/bag/versions/1", headers=stack.manage_headers)
    assert version.json()["config"]["batchifier"]["name"] == "pad"


def test_translator_from_the_how_to_needs_trust_and_works(stack, tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs/howto/write-a-translator.md").read_text()
    code, settings = (
        re.search(f"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "yaml")
    )
    nodes = [make_node("ReduceSum", ["counts", "axes"], ["total"], keepdims=0)]
    ends = [edge("counts", shape=["batch", 2])], [edge("total")]
    folder = save_onnx(tmp_path / "spam", onnx_graph(nodes, *ends, {"axes": [1]})).parent
    write_files(tmp_path, {"spam/translator.py": code, "spam.yaml": settings})
    write_files(folder, {"words.txt": "free\nprize\n"})
    refused = stack.cli("register", "spam", folder, "--config", tmp_path / "spam.yaml", check=False)
    assert refused.returncode
    assert "--trust-code" in refused.stderr

    stack.register("spam", folder, tmp_path / "spam.yaml", trust_code=True)
    items = [
        {"inputs": {"text": "FREE prize"}},
        {"inputs": {"text": " "}},
        {"inputs": {"text": "FREE prize"}, "parameters": {"threshold": 5}},
    ]
    reply = stack.http.post("/api/v1/models/spam/predict", json={"items": items})
    assert outputs_of(reply, "spam") == [True, "invalid_input", False]


def test_out_of_memory_costs_no_item_and_is_remembered(stack, tmp_path):
    predict = """
        if len(x) > 4:
            self.failures += 1
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return {"y": x + 1000 * self.failures}
    """
    folder = python_model(tmp_path, predict, "self.failures = 0")
    stack.register("cramped", folder, config("INT64"), trust_code=True)
    for _ in range(2):
        reply = stack.predict("cramped", *({"x": n} for n in range(16)))
        # Batches of 16 and of 8 fail once each, and are not tried again.
        assert outputs_of(reply, "y") == [2000 + n for n in range(16)]


def test_poisoned_context_replaces_the_process_and_fails_only_its_cause(make_stack, tmp_path):
    predict = """
        self.poisoned |= bool((x == 13).any())
        if self.poisoned:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return {"y": np.full(len(x), os.getpid())}
    """
    stack = make_stack()
    folder = python_model(tmp_path, predict, "self.poisoned = False")
    stack.register("fragile", folder, config("INT64"), trust_code=True)
    (before,) = outputs_of(stack.predict("fragile", {"x": 1}), "y")
    reply = stack.predict("fragile", {"x": 1}, {"x": 13}, {"x": 2}, timeout_ms=80_000)
    assert [result["status"] for result in reply.json()["results"]] == ["ok", "error", "ok"]
    assert outputs_of(reply, "y")[1] == "worker_crashed"
    (after,) = outputs_of(stack.predict("fragile", {"x": 3}), "y")
    assert isinstance(after, int)
    assert after != before
