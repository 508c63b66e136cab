"""Tiny seeded models of each task, against the library that saved them."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from batchline import BatchlineError
from batchline.core.versions import Version
from batchline.translators.text.tokenizer import read_tokenizer
from batchline.translators.text.tokenizer_config import check_tokenizer_config
from tests.support.executors import run
from tests.support.inspected import pending
from workers.lifecycle.inspection.steps import inspect
from workers.lifecycle.loading import load_version

pytestmark = [pytest.mark.heavy, pytest.mark.small]


@pytest.fixture(scope="module")
def tiny():
    pytest.importorskip("transformers")
    from tests.support import tiny_transformers

    return tiny_transformers


def loaded(folder, **config):
    """Inspected in this process, which spares each test the import of torch."""
    reports = []
    inspect(pending(config, trusted=False), folder, "cpu", reports.append)
    outcome = reports[-1]
    assert not outcome.inspection.runs_alone
    return load_version(Version("uid", "m", 1, outcome.config, outcome.inspection), folder, "cpu")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_same_labels(got, expected, tolerance=1e-4):
    assert got["labels"] == [entry["label"] for entry in expected]
    assert got["scores"] == pytest.approx([entry["score"] for entry in expected], abs=tolerance)


def test_folder_is_served_by_a_worker_with_no_config_and_no_trust(tiny, stack, tmp_path):
    folder = tiny.tiny_bert(tmp_path, id2label={0: "no", 1: "maybe", 2: "yes"})
    stack.register("tiny-bert", folder)
    reply = stack.predict("tiny-bert", *({"text": text} for text in [*tiny.TEXTS, "a " * 200]))
    *results, too_long = reply.json()["results"]
    library = tiny.transformers.pipeline(
        "text-classification", str(folder), top_k=None, device="cpu"
    )
    for result, expected in zip(results, library(tiny.TEXTS), strict=True):
        assert_same_labels(result["outputs"], expected)
    assert too_long["error"]["code"] == "invalid_input"


@pytest.mark.parametrize(
    ("settings", "options", "tolerance"),
    [
        ({}, {}, 1e-4),
        ({"problem_type": "multi_label_classification", "num_labels": 3}, {}, 1e-4),
        ({"problem_type": "regression", "num_labels": 1}, {}, 1e-4),
        ({}, {"precision": "fp16"}, 0.02),
        ({}, {"precision": "bf16"}, 0.1),
    ],
)
def test_text_classification(tiny, tmp_path, settings, options, tolerance):
    folder = tiny.tiny_bert(tmp_path, **settings)
    results = run(loaded(folder, runtime_options=options), *({"text": t} for t in tiny.TEXTS))
    library = tiny.transformers.pipeline(
        "text-classification", str(folder), top_k=None, device="cpu"
    )
    for got, expected in zip(results, library(tiny.TEXTS), strict=True):
        scores = dict(zip(got["labels"], got["scores"], strict=True))
        assert scores == pytest.approx({e["label"]: e["score"] for e in expected}, abs=tolerance)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_embeddings(tiny, tmp_path, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(tiny.tiny_bert(tmp_path / "bert", "BertModel")))
    steps = [encoder, modules.Pooling(16, pooling), modules.Dense(16, 8), modules.Normalize()]
    library = SentenceTransformer(
        modules=steps, prompts={"query": "q "}, default_prompt_name="query", device="cpu"
    )
    library.max_seq_length = 24
    library.save(str(tmp_path / "saved"), create_model_card=False)
    results = run(loaded(tmp_path / "saved"), *({"text": text} for text in tiny.TEXTS))
    got = [result["embedding"] for result in results]
    np.testing.assert_allclose(got, library.encode(tiny.TEXTS), atol=1e-4)


@pytest.mark.parametrize(
    "family", ["Bert", "DistilBert", "Electra", "Roberta", "XLMRoberta", "MPNet"]
)
def test_texts_laid_end_to_end_do_not_see_each_other(tiny, tmp_path, family):
    folder = tiny.tiny_bert(tmp_path, f"{family}ForSequenceClassification")
    executor = loaded(folder)
    assert executor.runtime.skips_padding == (family != "MPNet")
    model = getattr(tiny.transformers, f"{family}ForSequenceClassification").from_pretrained(folder)
    tokenizer = tiny.transformers.BertTokenizer.from_pretrained(folder)
    results = run(executor, *({"text": text} for text in tiny.TEXTS))
    for got, text in zip(results, tiny.TEXTS, strict=True):
        expected = model(tokenizer(text, return_tensors="pt")["input_ids"]).logits.softmax(1)
        assert got["scores"] == pytest.approx(sorted(expected[0].tolist())[::-1], abs=1e-4)


def test_reranking(tiny, tmp_path):
    from sentence_transformers import CrossEncoder

    library = CrossEncoder(str(tiny.tiny_bert(tmp_path / "bert", num_labels=1)), device="cpu")
    library.save(str(tmp_path / "saved"), create_model_card=False)
    pairs = [(query, text) for query in tiny.TEXTS for text in tiny.TEXTS]
    results = run(loaded(tmp_path / "saved"), *({"query": q, "text": t} for q, t in pairs))
    np.testing.assert_allclose([r["score"] for r in results], library.predict(pairs), atol=1e-4)


@pytest.mark.parametrize("aggregation", ["simple", "first"])
def test_token_classification(tiny, tmp_path, aggregation):
    labels = dict(enumerate(["O", "B-X", "I-X", "B-Y", "I-Y"]))
    folder = tiny.tiny_bert(tmp_path, "BertForTokenClassification", id2label=labels)
    translator = {"name": "token-classification", "options": {"aggregation": aggregation}}
    results = run(loaded(folder, translator=translator), *({"text": t} for t in tiny.TEXTS))
    library = tiny.transformers.pipeline(
        "ner", str(folder), aggregation_strategy=aggregation, device="cpu"
    )
    assert any(result["labels"] for result in results)
    for got, expected in zip(results, library(tiny.TEXTS), strict=True):
        for ours, theirs in (("labels", "entity_group"), ("starts", "start"), ("ends", "end")):
            assert got[ours] == [entity[theirs] for entity in expected]
        assert got["scores"] == pytest.approx([entity["score"] for entity in expected], abs=1e-4)


def test_image_classification_and_embedding(tiny, tmp_path):
    files = [tiny.noise_png(20, 50), tiny.noise_png(90, 41)]
    images, items = [Image.open(io.BytesIO(f)) for f in files], [{"image": f} for f in files]
    folder = tiny.tiny_vit(tmp_path / "classes")
    library = tiny.transformers.pipeline("image-classification", str(folder), device="cpu")
    for got, expected in zip(run(loaded(folder), *items), library(images), strict=True):
        assert_same_labels(got, expected)

    folder = tiny.tiny_vit(tmp_path / "plain", "ViTModel")
    library = tiny.transformers.pipeline("image-feature-extraction", str(folder), device="cpu")
    for got, (expected,) in zip(
        run(loaded(folder), *items), library(images, pool=True), strict=True
    ):
        np.testing.assert_allclose(got["embedding"], expected, atol=1e-4)


def test_raw_translator_takes_token_ids_within_the_vocabulary(tiny, tmp_path):
    executor = loaded(tiny.tiny_bert(tmp_path), translator="raw")
    rest = {"attention_mask": [1, 1], "token_type_ids": [0, 0]}
    good, bad = run(executor, {"input_ids": [2, 3], **rest}, {"input_ids": [2, 57], **rest})
    assert len(good["logits"]) == 2
    assert str(bad) == "input_ids: 57 is above the maximum, 56"


def test_repositorys_code_and_pickles_are_never_touched(tiny, tmp_path):
    folder = tiny.tiny_bert(tmp_path / "model")
    expected = run(loaded(folder), {"text": "a cat"})
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    (folder / "adapter_model.bin").write_bytes(b"cbuiltins\nopen\n(V%b\nVw\ntR." % bytes(ran))
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.A", "own.A"]})
    edit(
        folder / "config.json",
        auto_map={"AutoConfig": "own.A", "AutoModelForSequenceClassification": "own.A"},
        _attn_implementation_internal="not a kernel",
    )
    assert run(loaded(folder), {"text": "a cat"}) == expected
    edit(folder / "config.json", transformers_weights="adapter_model.bin")
    with pytest.raises(BatchlineError, match=r"transformers_weights names 'adapter_model\.bin'"):
        loaded(folder)
    edit(folder / "config.json", model_type="own")
    with pytest.raises(BatchlineError, match="own code is never run"):
        loaded(folder)
    assert not ran.exists()


@pytest.mark.parametrize(
    ("kind", "change", "options", "message"),
    [
        ("BertForMaskedLM", None, {}, "cannot tell a supported task from BertForMaskedLM"),
        ("BertModel", None, {"task": "reranking"}, "not saved for reranking: it lacks 2 weights"),
        ("BertModel", None, {"task": "image"}, "a bert model cannot do image"),
        ("BertModel", "pointer", {}, "model.safetensors: not a whole safetensors file"),
        ("BertModel", "quantized", {}, "quantization_config is not supported"),
        ("BertModel", None, {}, "pooling: no file says how the tokens become one vector"),
        ("BertModel", "cased", {}, "splits text otherwise"),
    ],
)
def test_model_that_cannot_be_served_rightly_is_refused(
    tiny, tmp_path, kind, change, options, message
):
    folder = tiny.tiny_bert(tmp_path, kind)
    if change == "pointer":
        (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    elif change == "quantized":
        edit(folder / "config.json", quantization_config={"quant_method": "gptq"})
    elif change == "cased":
        edit(folder / "tokenizer_config.json", do_lower_case=False)
    with pytest.raises(BatchlineError, match=message):
        loaded(folder, runtime_options=options)


def test_stored_version_with_an_adapter_does_not_answer_as_its_base(tiny, tmp_path):
    stored = loaded(tiny.tiny_bert(tmp_path)).version
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(BatchlineError, match=r"adapter_config\.json: .*merge_and_unload"):
        load_version(stored, tmp_path, "cpu")


def test_shard_that_the_index_does_not_list_is_not_read(tiny, tmp_path):
    expected = run(loaded(tiny.tiny_bert(tmp_path)), {"text": "a cat"})
    model = tiny.transformers.BertForSequenceClassification.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    (tmp_path / "model.safetensors").rename(tmp_path / "model-00001-of-00001.safetensors")
    assert run(loaded(tmp_path), {"text": "a cat"}) == expected


def sentence_model(tiny, folder, steps, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(tiny.tiny_bert(folder / "bert", "BertModel")))
    library = SentenceTransformer(modules=[encoder, *steps(modules)], device="cpu", **settings)
    library.save(str(folder / "saved"), create_model_card=False)
    return library


TOKENS = {"module_input_name": "token_embeddings"}
STEPS = {
    "residual": lambda m: [m.Pooling(16), m.Dense(16, 16, use_residual=True)],
    "projected residual": lambda m: [m.Pooling(16), m.Dense(16, 8, use_residual=True)],
    "on tokens": lambda m: [m.Dense(16, 8, **TOKENS), m.Normalize(**TOKENS), m.Pooling(8)],
    "on pooled tokens": lambda m: [m.Pooling(16), m.Dense(16, 16, **TOKENS)],
    "dense last": lambda m: [m.Pooling(16), m.Normalize(), m.Dense(16, 8)],
    "truncate_dim": lambda m: [m.Pooling(16), m.Normalize()],
}


@pytest.mark.parametrize("name", STEPS)
def test_saved_steps_give_the_librarys_vector(tiny, tmp_path, name):
    settings = {"truncate_dim": 5} if name == "truncate_dim" else {}
    library = sentence_model(tiny, tmp_path, STEPS[name], **settings)
    results = run(loaded(tmp_path / "saved"), *({"text": text} for text in tiny.TEXTS))
    got = [result["embedding"] for result in results]
    np.testing.assert_allclose(got, library.encode(tiny.TEXTS), atol=1e-4)


def test_cross_encoders_default_prompt_is_used(tiny, tmp_path):
    from sentence_transformers import CrossEncoder

    prompts = {"prompts": {"ask": "is it so "}, "default_prompt_name": "ask"}
    library = CrossEncoder(str(tiny.tiny_bert(tmp_path / "bert", num_labels=1)), **prompts)
    library.save(str(tmp_path / "saved"), create_model_card=False)
    (result,) = run(loaded(tmp_path / "saved"), {"query": "a cat", "text": "naps"})
    assert result["score"] == pytest.approx(library.predict([("a cat", "naps")])[0], abs=1e-4)


def test_one_unnamed_label_is_not_taken_for_a_reranker(tiny, tmp_path):
    folder = tiny.tiny_bert(tmp_path, num_labels=1)
    with pytest.raises(BatchlineError, match=r"add `runtime_options: \{task: reranking\}`"):
        loaded(folder)
    for task, inputs in (("reranking", ["query", "text"]), ("text-classification", ["text"])):
        signature = loaded(folder, runtime_options={"task": task}).version.signature
        assert [spec.name for spec in signature.inputs] == inputs


@pytest.mark.parametrize(
    "library",
    ["SentenceTransformer.encode", "CrossEncoder.predict", "text-cl", "token-cl", "image-cl"],
)
def test_registration_fails_on_an_answer_unlike_the_librarys(tiny, tmp_path, monkeypatch, library):
    from workers.runtimes.transformers.runtime import RUNTIME

    folder, options = tmp_path / "saved", {}
    if library == "SentenceTransformer.encode":
        sentence_model(tiny, tmp_path, STEPS["residual"])
    elif library == "CrossEncoder.predict":
        tiny.tiny_bert(folder, num_labels=1)
        options = {"task": "reranking"}
    elif library == "token-cl":
        labels = dict(enumerate(["O", "B-X", "I-X"]))
        tiny.tiny_bert(folder, "BertForTokenClassification", id2label=labels)
    else:
        (tiny.tiny_bert if library.startswith("text") else tiny.tiny_vit)(folder)
    loaded(folder, runtime_options=options)
    right = RUNTIME.predict
    monkeypatch.setattr(
        RUNTIME,
        "predict",
        lambda self, inputs: {k: v * 1.1 for k, v in right(self, inputs).items()},
    )
    with pytest.raises(BatchlineError, match=f"would not be what .*{library}"):
        loaded(folder, runtime_options=options)


@pytest.mark.parametrize(
    "family", ["Albert", "DebertaV2", "Funnel", "MPNet", "Qwen2", "T5", "XLMRoberta", "XLNet"]
)
def test_tokenizer_as_the_library_saves_it_is_accepted(tmp_path, family):
    getattr(pytest.importorskip("transformers"), f"{family}Tokenizer")().save_pretrained(tmp_path)
    check_tokenizer_config(tmp_path, read_tokenizer(tmp_path, None))
