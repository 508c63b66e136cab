"""Real models from Hugging Face, converted and held to their own library's answers."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from tests.workers.optimization.converters.encoders.converted import (
    Converting,
    answers,
    assert_alike,
    column,
    cosines,
)

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def sentences():
    """Prose that no model was made for: the openings of Python's own help topics."""
    from pydoc_data.topics import topics

    prose = re.sub(r"\s+", " ", " ".join(topics.values()))
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{15,300}\.", prose)))[:48]


def download(repository):
    patterns = ["*.json", "vocab.txt", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns="onnx/*"))


def test_minilm_is_exact_in_fp32_and_close_in_int8(sentences, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    rows = [{"text": text} for text in sentences]
    converting = Converting(folder, rows[:2], tmp_path)
    rows += converting.probes
    expected = SentenceTransformer(str(folder)).encode([row["text"] for row in rows])
    exact = converting.write("onnx").run(*rows)
    np.testing.assert_allclose(column(exact, "embedding"), expected, atol=1e-5)

    executor = converting.write("onnx-int8").executor()
    together = answers(executor, rows)
    assert cosines(expected, column(together, "embedding")).mean() > 0.995
    assert_alike(together[:8], [answers(executor, [row])[0] for row in rows[:8]], 0)


def test_distilbert_keeps_its_labels_in_int8(sentences, tmp_path):
    import transformers

    folder = download("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    rows = [{"text": text} for text in sentences]
    converting = Converting(folder, rows[:16], tmp_path)
    found = transformers.pipeline("text-classification", str(folder))(sentences)
    labels, scores = column(found, "label"), column(found, "score")
    exact = converting.write("onnx").run(*rows)
    assert column(exact, "labels")[:, 0].tolist() == labels.tolist()
    np.testing.assert_allclose(column(exact, "scores")[:, 0], scores, atol=1e-4)

    quantized = converting.write("onnx-int8").run(*rows)
    assert (column(quantized, "labels")[:, 0] == labels)[scores > 0.7].all()
    assert np.abs(column(quantized, "scores")[:, 0] - scores).mean() < 0.02


def test_cross_encoder_keeps_its_scores_in_int8(sentences, tmp_path):
    from sentence_transformers import CrossEncoder

    folder = download("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [(sentences[at // 2 * 2][:40], text) for at, text in enumerate(sentences)]
    rows = [{"query": query, "text": text} for query, text in pairs]
    converting = Converting(folder, rows[:16], tmp_path)
    expected = CrossEncoder(str(folder)).predict(pairs)
    exact = converting.write("onnx-per-item").run(*rows)
    np.testing.assert_allclose(column(exact, "score"), expected, atol=1e-3)
    errors = column(converting.write("onnx-int8").run(*rows), "score") - expected
    assert errors.std() < 0.05 * expected.std()


def test_resnet_is_exact_in_fp32_and_close_in_int8(tmp_path):
    import torch
    import transformers
    from sklearn.datasets import load_sample_images

    folder = download("microsoft/resnet-50")
    crops = [
        Image.fromarray(photo[9 * at : 9 * at + 260, 20 * at : 20 * at + 300])
        for at in range(16)
        for photo in load_sample_images().images
    ]
    rows = []
    for crop in crops:
        crop.save(file := io.BytesIO(), "PNG")
        rows.append({"image": {"b64": base64.b64encode(file.getvalue()).decode()}})
    converting = Converting(folder, rows, tmp_path, {"runtime_options": {"task": "image"}})
    pixels = transformers.ConvNextImageProcessorPil.from_pretrained(folder)(crops[-6:])
    with torch.inference_mode():
        library = transformers.AutoModel.from_pretrained(folder)
        pooled = library(torch.tensor(np.array(pixels["pixel_values"]))).pooler_output
    expected = pooled.flatten(1).numpy()
    exact, quantized = (converting.write(name).run(*rows[-6:]) for name in ("onnx", "onnx-int8"))
    assert cosines(expected, column(exact, "embedding")).min() > 0.99999
    assert cosines(expected, column(quantized, "embedding")).mean() > 0.9
