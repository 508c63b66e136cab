"""Well-known models, registered with no config, against their own libraries."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

TEXTS = [
    "Wonderful.",
    "Angela Merkel met Tim Cook of Apple in São Paulo 😀, and nobody enjoyed it.",
    "  Dr. Wolfgang Przybylski left   the United Nations;\nthe 北京 office stayed. ",
    "The plot drags, the jokes fall flat and Hollywood should apologise. " * 12,
    "I liked it",
]
TOO_LONG = "Berlin has many people, and more arrive every year. " * 80


@pytest.fixture(scope="module")
def pipeline():
    transformers = pytest.importorskip("transformers")
    return lambda *arguments, **options: transformers.pipeline(*arguments, device="cpu", **options)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Real photographs: wide, on its side with an EXIF turn, grey, and with an alpha channel."""
    from sklearn.datasets import load_sample_image

    folder = tmp_path_factory.mktemp("photos")
    temple, flower = (Image.fromarray(load_sample_image(n)) for n in ("china.jpg", "flower.jpg"))
    exif = Image.Exif()
    exif[0x0112] = 6
    temple.save(folder / "1.jpg")
    flower.crop((180, 0, 440, 427)).rotate(90, expand=True).save(folder / "2.jpg", exif=exif)
    temple.convert("L").save(folder / "3.png")
    flower.convert("RGBA").save(folder / "4.webp")
    return sorted(folder.iterdir())


def served(stack, repository, items, bad, **fields):
    """Two lists of the items' outputs: sent alone, and together around an item that fails."""
    ref = stack.register(repository.split("/")[1].lower()[:40], f"hf:{repository}")
    fields["timeout_ms"] = 85_000
    alone = [stack.predict(ref, item, **fields).json()["results"][0] for item in items]
    first, failed, *rest = stack.predict(ref, items[0], bad, *items[1:], **fields).json()["results"]
    assert failed["error"]["code"] == "invalid_input"
    return [[result["outputs"] for result in results] for results in (alone, [first, *rest])]


def image_items(photos):
    files = [photo.read_bytes() for photo in photos]
    *items, cut = (
        {"image": {"b64": base64.b64encode(f).decode()}} for f in [*files, files[0][:999]]
    )
    return items, cut


def assert_same_labels(runs, expected):
    for outputs in runs:
        for got, entries in zip(outputs, expected, strict=True):
            assert got["labels"] == [entry["label"] for entry in entries]
            assert got["scores"] == pytest.approx([entry["score"] for entry in entries], abs=1e-4)


def test_sentiment(stack, pipeline):
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    runs = served(stack, repository, [{"text": text} for text in TEXTS], {"text": TOO_LONG})
    assert_same_labels(runs, pipeline("text-classification", repository, top_k=None)(TEXTS))
    assert runs[0][0]["labels"] == ["POSITIVE", "NEGATIVE"]


def test_embeddings(stack):
    repository, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, TOO_LONG, ""]
    library = pytest.importorskip("sentence_transformers").SentenceTransformer(repository)
    for outputs in served(stack, repository, [{"text": text} for text in texts], {"text": 3}):
        got = [output["embedding"] for output in outputs]
        np.testing.assert_allclose(got, library.encode(texts), atol=1e-5)


def test_reranking(stack):
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("Who met Tim Cook?", text) for text in [*TEXTS, TOO_LONG]]
    pairs.append((TOO_LONG + "Why?", TOO_LONG))
    expected = pytest.importorskip("sentence_transformers").CrossEncoder(repository).predict(pairs)
    items = [{"query": query, "text": text} for query, text in pairs]
    for outputs in served(stack, repository, items, {"text": "no query"}):
        np.testing.assert_allclose([output["score"] for output in outputs], expected, atol=1e-4)


def test_named_entities(stack, pipeline):
    repository = "dslim/bert-base-NER"
    expected = pipeline("ner", repository, aggregation_strategy="simple")(TEXTS)
    for outputs in served(stack, repository, [{"text": t} for t in TEXTS], {"text": TOO_LONG}):
        assert outputs[1]["words"][:2] == ["Angela Merkel", "Tim Cook"]
        for got, entities in zip(outputs, expected, strict=True):
            for ours, theirs in (("labels", "entity_group"), ("starts", "start"), ("ends", "end")):
                assert got[ours] == [entity[theirs] for entity in entities]
            assert got["scores"] == pytest.approx([e["score"] for e in entities], abs=1e-4)


def test_image_classification(stack, pipeline, photos):
    repository = "microsoft/resnet-50"
    expected = pipeline("image-classification", repository)([str(photo) for photo in photos])
    assert_same_labels(served(stack, repository, *image_items(photos)), expected)


def test_object_detection(stack, pipeline, photos, tmp_path):
    repository, threshold, photos = "facebook/detr-resnet-50", 0.2, photos[:3]
    # Only the reference needs these, and torchvision's minor version is torch's plus 15.
    minor = int(pytest.importorskip("torch").__version__.split(".")[1]) + 15
    install = [
        "uv",
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        tmp_path,
    ]
    subprocess.run([*install, "timm", f"torchvision==0.{minor}.*"], check=True)
    script = Path(__file__).with_name("detr_reference.py")
    printed = subprocess.check_output(
        [sys.executable, script, repository, str(threshold), *photos],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    expected = [json.loads(line) for line in printed.splitlines()]
    assert all(found["boxes"] for found in expected[:2])
    parameters = {"threshold": threshold}
    for outputs in served(stack, repository, *image_items(photos), parameters=parameters):
        for got, found in zip(outputs, expected, strict=True):
            assert got["labels"] == found["labels"]
            np.testing.assert_allclose(got["scores"], found["scores"], atol=1e-3)
            np.testing.assert_allclose(got["boxes"], found["boxes"], atol=0.1)
