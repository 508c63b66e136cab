"""An ONNX embedder behind /v1/embeddings, called by OpenAI's client."""

import numpy as np
import openai
import pytest
from onnx.helper import make_node

from tests.support.generation import openai_client
from tests.support.models import edge, onnx_graph, save_onnx

OPTIONS = {"pooling": "mean", "truncation": "end", "max_tokens": 6}
CONFIG = {"translator": {"name": "text-embedding", "options": OPTIONS}}
FITS, LONG = "hi " * 4, "hi " * 5
FORGET_TRUNCATED = """
import json
from registry.models import ModelVersion

inspection = json.loads(ModelVersion.objects.get().findings_json)
signature = inspection["caller_signature"]
for side, name in (("outputs", "truncated"), ("parameters", "report_truncation")):
    signature[side] = [spec for spec in signature[side] if spec["name"] != name]
ModelVersion.objects.update(findings_json=json.dumps(inspection))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A text's vector is each token's share of it."""
    folder = tmp_path_factory.mktemp("shares")
    nodes = [make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])]
    inputs = [edge(name, "INT64", ["batch", "n"]) for name in ("input_ids", "attention_mask")]
    outputs = [edge("last_hidden_state", shape=["batch", "n", 5])]
    save_onnx(folder, onnx_graph(nodes, inputs, outputs, {"table": np.eye(5, dtype="float32")}))
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nhi")
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def embed(stack, folder):
    stack.register("shares", folder, CONFIG)
    with openai_client(stack) as client:
        yield lambda input, **options: client.embeddings.create(
            model="shares", input=input, **options
        )


def test_embedder_with_no_pooling_file_must_declare_it(stack, folder):
    with pytest.raises(AssertionError, match=r"(?s)failed:.*\{pooling: mean\}"):
        stack.register("unpooled", folder, {"translator": "text-embedding"})


def test_reply_says_which_texts_were_cut_and_a_caller_may_forbid_it(embed):
    assert [entry.truncated for entry in embed([FITS, LONG]).data] == [False, True]
    with pytest.raises(openai.BadRequestError, match="7 tokens are more than the model's 6"):
        embed([FITS, LONG], extra_body={"truncation": "error"})


def test_version_stored_without_truncated_still_cuts_and_says_so(make_stack, folder):
    own = make_stack()
    own.register("shares", folder, CONFIG)
    own.worker.terminate()
    own.python(FORGET_TRUNCATED)
    own.start_worker()
    with openai_client(own) as client:
        reply = client.embeddings.create(model="shares", input=[FITS, LONG])
    assert [entry.truncated for entry in reply.data] == [False, True]
    assert "truncated" not in own.http.get("/v2/models/shares").raise_for_status().text


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_dimensions_cut_the_vector_and_then_normalise_it(embed, options):
    (entry,) = embed("hi", dimensions=4, **options).data
    assert entry.embedding == pytest.approx([0, 0, 0.5**0.5, 0.5**0.5])
    for count in (0, 6):
        with pytest.raises(openai.BadRequestError) as refusal:
            embed("hi", dimensions=count, **options)
        assert refusal.value.param == "dimensions"


@pytest.mark.parametrize("ids", [[15339, 1917], [[15339], [1917]]])
def test_token_ids_are_refused_with_langchains_cure(embed, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(ids)
    assert embed(["[1]", "2"], extra_body={"metadata": {"run": 1}}).data
