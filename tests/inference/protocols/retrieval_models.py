"""An embedder and a reranker in ONNX, whose answers can be worked out by hand."""

import json

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node

from tests.support.models import edge, onnx_graph, save_onnx

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "so", "cafe", "##s"]
MAX_TOKENS = 10
_INPUTS = [edge(name, "INT64", ["batch", "n"]) for name in ("input_ids", "attention_mask")]


def reranker(folder, last_step="Identity"):
    """A pair's logit is 1 for each "good" and -2 for each "bad"."""
    nodes = [
        make_node("Gather", ["table", "input_ids"], ["each"]),
        make_node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        make_node("Mul", ["each", "mask"], ["real"]),
        make_node("ReduceSum", ["real", "axes"], ["sum"]),
        make_node(last_step, ["sum"], ["logits"]),
    ]
    table = np.array([{"good": 1, "bad": -2}.get(word, 0) for word in WORDS], "float32")
    outputs = [edge("logits", shape=["batch", 1])]
    return _saved(folder, onnx_graph(nodes, _INPUTS, outputs, {"table": table, "axes": [1]}))


def embedder(folder):
    """A text's vector is each word's share of its tokens. Its prompt `query` is "so "."""
    nodes = [make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])]
    outputs = [edge("last_hidden_state", shape=["batch", "n", len(WORDS)])]
    table = np.eye(len(WORDS), dtype="float32")
    _saved(folder, onnx_graph(nodes, _INPUTS, outputs, {"table": table}))
    settings = json.dumps({"prompts": {"query": "so "}})
    (folder / "config_sentence_transformers.json").write_text(settings)
    return folder


def config(name, **options):
    return {"translator": {"name": name, "options": options}}


def _saved(folder, graph):
    save_onnx(folder, graph)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": MAX_TOKENS}))
    return folder
