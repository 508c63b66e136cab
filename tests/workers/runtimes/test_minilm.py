"""A real export, downloaded here, gives through a worker what ONNX Runtime gives directly."""

import numpy as np
import pytest
from huggingface_hub import HfApi, hf_hub_download
from tokenizers import Tokenizer

from tests.workers.runtimes.served import version_of

REPO = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Hi.",
    "The quick brown fox jumps over the lazy dog.",
    "Batches form across callers, and each item still gets the result that it would get alone.",
    "No!",
]

pytestmark = [pytest.mark.heavy, pytest.mark.small]


@pytest.fixture(scope="module")
def model_file():
    return hf_hub_download(REPO, "onnx/model.onnx")


def test_sentences_of_different_lengths_match_onnx_runtime(stack, model_file):
    from workers.runtimes.onnx.runtime import onnxruntime

    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    tokenizer.no_padding()
    rows = [
        {"input_ids": e.ids, "attention_mask": e.attention_mask, "token_type_ids": e.type_ids}
        for e in tokenizer.encode_batch(SENTENCES)
    ]
    assert len({len(row["input_ids"]) for row in rows}) == 3
    ref = stack.register("minilm", model_file)

    results = stack.predict(ref, *rows).json()["results"]
    session = onnxruntime.InferenceSession(model_file)
    for row, result in zip(rows, results, strict=True):
        (direct,) = session.run(None, {name: np.array([values]) for name, values in row.items()})
        np.testing.assert_allclose(result["outputs"]["last_hidden_state"], direct[0], atol=1e-4)
    version = version_of(stack, ref)
    assert (version["runs_alone"], version["notes"]) == (None, [])


def test_hub_source_is_pinned_and_brings_one_model(model_file):
    from batchline.core.config.version_config import VersionConfig
    from registry.sources import prepare

    with prepare(f"hf:{REPO}@main", VersionConfig(), allowed_urls=None) as prepared:
        assert prepared.label == f"hf:{REPO}@{HfApi().model_info(REPO).sha}"
        assert [file.name for file in prepared.folder.rglob("*.onnx")] == ["model.onnx"]
        assert (prepared.folder / "tokenizer.json").is_file()
