import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from batchline import InvalidInput
from batchline.core.errors import InvalidConfig
from batchline.translators.text.tokenizer import read_max_tokens, read_tokenizer
from tests.support.executors import executor_for, run, specs

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "new", "york", "##er", "in", "ada"]
TOKENS = specs(input_ids=("INT64", -1), attention_mask=("INT64", -1), token_type_ids=("INT32", -1))


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(data if isinstance(data, str) else json.dumps(data))


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, {"vocab.txt": "\n".join(WORDS), "tokenizer_config.json": {"max_len": 9}})
    return tmp_path


def text_model(folder, name, predict, outputs, inputs=TOKENS, batchifier="pad", **options):
    translator = {"name": name, "options": options}
    return executor_for(
        predict, inputs, outputs, folder=folder, translator=translator, batchifier=batchifier
    )


def counts(inputs):
    return {"logits": np.stack([(inputs["input_ids"] == n).sum(1) for n in (5, 4)], 1)}


def sentiment(folder, **options):
    write(folder, {"config.json": {"id2label": {"1": "yes", "0": "no"}}})
    return text_model(folder, "text-classification", counts, specs(logits=("FP32", 2)), **options)


def test_texts_of_different_lengths_share_a_call(folder):
    executor = sentiment(folder)
    good, bad, empty = run(executor, {"text": "GOOD"}, {"text": "bad bad in York"}, {"text": ""})
    assert (good["labels"], bad["labels"]) == (["yes", "no"], ["no", "yes"])
    assert good["scores"][0] == pytest.approx(1 / (1 + np.exp(-1)))
    assert empty["scores"] == [0.5, 0.5]
    assert len(executor.runtime.calls) == 1


def test_truncation_is_declared_and_an_item_may_choose(folder):
    long = {"text": "good " * 7 + "bad " * 7}
    asked = [{"truncation": "end"}, {}, {"truncation": "start"}, {"truncation": "middle"}]
    end, refused, start, unknown = run(sentiment(folder), *[long] * 4, parameters=asked)
    assert (end["labels"][0], start["labels"][0]) == ("yes", "no")
    assert isinstance(refused, InvalidInput)
    assert "text: 16 tokens are more than the model's 9" in str(refused)
    assert unknown.path == "parameters.truncation"
    assert run(sentiment(folder, truncation="start"), long) == [start]
    (huge,) = run(sentiment(folder, truncation="end"), {"text": "a" * 1_000_001})
    assert "more than 1000000 characters" in huge.message


def test_tokenizer_saved_with_padding_and_truncation_does_neither(folder):
    tokenizer = read_tokenizer(folder, None)
    tokenizer.enable_padding(length=30)
    tokenizer.enable_truncation(3)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "vocab.txt").unlink()
    executor = sentiment(folder)
    assert run(executor, {"text": "bad good good"})[0]["labels"][0] == "yes"
    assert executor.runtime.calls[0]["input_ids"] == (1, 5)


@pytest.mark.parametrize("truncation", ["end", "start"])
@pytest.mark.parametrize("lengths", [(2, 300), (300, 301), (301, 300), (300, 300), (30_000,) * 2])
def test_long_pairs_are_cut_as_the_tokenizer_cuts_them(folder, lengths, truncation):
    seen = []

    def model(inputs):
        seen.append(inputs)
        return {"logits": np.zeros((1, 1))}

    def pair(lengths):
        return [" ".join(WORDS[4 + n % 4] for n in range(length)) for length in lengths]

    options = {"truncation": truncation, "max_tokens": 8}
    executor = text_model(folder, "reranking", model, specs(logits=("FP32", 1)), **options)
    assert run(executor, dict(zip(["query", "text"], pair(lengths), strict=True))) == [
        {"score": 0.5}
    ]
    tokenizer = read_tokenizer(folder, None)
    tokenizer.enable_truncation(8, direction="right" if truncation == "end" else "left")
    expected = tokenizer.encode(*pair(length if length < 1000 else 300 for length in lengths))
    assert seen[0]["input_ids"].tolist() == [expected.ids]
    assert seen[0]["token_type_ids"].tolist() == [expected.type_ids]


def embedder(folder, **options):
    def model(inputs):
        ids = inputs["input_ids"]
        return {"last_hidden_state": np.stack([ids, np.ones_like(ids)], -1), "other": ids[:, :2]}

    outputs = specs(other=("FP32", 2), last_hidden_state=("FP32", -1, 2))
    return text_model(folder, "text-embedding", model, outputs, **options)


@pytest.mark.parametrize(("pooling", "first"), [("mean", 5), ("cls", 2), ("max", 10), ("last", 3)])
@pytest.mark.parametrize("length", [-1, 7])
def test_pooling_sees_no_padding(folder, pooling, first, length):
    inputs = specs(input_ids=("INT64", length), attention_mask=("BOOL", length))
    batchifier = "pad" if length == -1 else "stack"
    executor = embedder(folder, pooling=pooling, inputs=inputs, batchifier=batchifier)
    items = {"text": "ada"}, {"text": "good good good"}
    short, long = run(executor, *items, parameters=[{}, {"usage": True}])
    assert long["prompt_tokens"] == 5
    assert short == {"embedding": [first, 1]}


def test_sentence_transformers_steps_are_followed(folder):
    steps = ["Transformer", "Pooling", "Dense", "Normalize"]
    modules = [
        {"type": f"sentence_transformers.models.{s}", "path": f"{n}_{s}"}
        for n, s in enumerate(steps)
    ]
    write(
        folder,
        {
            "modules.json": modules,
            "1_Pooling/config.json": {"pooling_mode_max_tokens": True, "include_prompt": True},
            "2_Dense/config.json": {"activation_function": "torch.nn.Identity"},
        },
    )
    weights = {"linear.weight": np.float32([[1, 0], [0, 3], [0, 0]])}
    save_file(weights, folder / "2_Dense/model.safetensors")
    asked = [{}, {"normalize": False}, {"normalize": False, "prefix": "ada "}]
    unit, plain, prefixed = run(embedder(folder), *[{"text": "good"}] * 3, parameters=asked)
    assert unit["embedding"] == pytest.approx([0.8, 0.6, 0])
    assert (plain["embedding"], prefixed["embedding"]) == ([4, 3, 0], [10, 3, 0])

    write(folder, {"1_Pooling/config.json": {"pooling_mode": "weightedmean"}})
    with pytest.raises(InvalidConfig, match="saved with weightedmean"):
        embedder(folder)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("simple", ["Ada PER", "Ada PER", "New  York LOC", "er PER"]),
        ("first", ["Ada PER", "Ada PER", "New  Yorker LOC"]),
        ("none", ["Ada B-PER", "Ada B-PER", "New B-LOC", "York I-LOC", "er B-PER"]),
    ],
)
def test_spans_count_characters_of_the_text_as_sent(folder, aggregation, expected):
    tags = np.eye(4)[[0, 0, 1, 1, 0, 0, 2, 3, 1, 0, 1]] * 20
    executor = text_model(
        folder,
        "token-classification",
        lambda inputs: {"logits": tags[inputs["input_ids"]]},
        specs(logits=("FP32", -1, 4)),
        labels=["O", "B-PER", "B-LOC", "I-LOC"],
        aggregation=aggregation,
    )
    text = "😀 Ada Ada in New  Yorker"
    found, none = run(executor, {"text": text}, {"text": "in"})
    assert [f"{w} {n}" for w, n in zip(found["words"], found["labels"], strict=True)] == expected
    assert [text[a:b] for a, b in zip(found["starts"], found["ends"], strict=True)] == found[
        "words"
    ]
    assert found["scores"] == pytest.approx([1] * len(expected))
    assert none == {"words": [], "labels": [], "scores": [], "starts": [], "ends": []}


def test_limit_comes_from_the_files(folder):
    write(folder, {"tokenizer_config.json": {"model_max_length": int(1e30)}})
    assert read_max_tokens(folder) == 512
    write(folder, {"config.json": {"model_type": "roberta", "max_position_embeddings": 130}})
    assert read_max_tokens(folder) == 128
    write(folder, {"sentence_bert_config.json": {"max_seq_length": 64}})
    assert read_max_tokens(folder) == 64


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"tokenizer.json": "{"}, {}, "tokenizer.json: not a tokenizer"),
        ({"tokenizer_config.json": "{,}"}, {}, "tokenizer_config.json: not valid JSON"),
        ({"tokenizer_config.json": []}, {}, "tokenizer_config.json: expected an object"),
        ({"vocab.txt": "a\nb"}, {}, "vocab.txt: not a BERT vocabulary"),
        ({}, {"tokenizer": "../vocab.txt"}, "not among the version's files"),
        ({}, {"output": "nope"}, r"output: name an output.*logits \(FP32"),
        ({}, {"inputs": specs(a=("INT64", -1), b=("INT64", -1))}, "can rename them"),
    ],
)
def test_unusable_files_and_options_fail_the_load(folder, files, options, message):
    write(folder, files)
    with pytest.raises(InvalidConfig, match=message):
        sentiment(folder, **options)


def steps(*kinds):
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}"}
        for n, kind in enumerate(kinds)
    ]


POOLED = {"modules.json": steps("Transformer", "Pooling"), "1_Pooling/config.json": {}}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"modules.json": []}, {}, r"options\.pooling: no file says.*\{pooling: mean\}"),
        ({"1_Pooling/config.json": {"heads": 2}}, {}, "1_Pooling/config.json: the key heads"),
        ({"sentence_bert_config.json": {"layer": 2}}, {}, "the key layer is unknown"),
        ({"config_sentence_transformers.json": {"whiten": True}}, {}, "the key whiten is unknown"),
        ({"tokenizer_config.json": {"stem": True}}, {}, "the key stem is unknown"),
        ({"tokenizer_config.json": {}}, {"truncation": "end"}, "max_tokens: no file says"),
        ({"modules.json": [{"type": "own.Transformer"}]}, {"pooling": "cls"}, "own.Transformer"),
    ],
)
def test_what_no_file_settles_is_asked_at_registration_only(folder, files, options, message):
    write(folder, POOLED)
    embedder(folder, **options).translator.check_declared()
    write(folder, files)
    stored = embedder(folder, **options)
    assert "embedding" in run(stored, {"text": "ada"})[0]
    with pytest.raises(InvalidConfig, match=message):
        stored.translator.check_declared()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sentence_bert_config.json", {"config_args": {"is_decoder": True}}, "config_args"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("sentence_xlnet_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("config_sentence_transformers.json", {"model_type": "ColBERT"}, "model_type ColBERT"),
        ("config_sentence_transformers.json", {"truncate_dim": 1}, "with `dimensions: 1`"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapanese"),
    ],
)
def test_setting_that_would_be_dropped_fails_a_stored_version_too(folder, name, content, message):
    write(folder, {name: content})
    with pytest.raises(InvalidConfig, match=message):
        embedder(folder, pooling="mean")


def test_stray_arguments_that_a_tokenizer_saved_are_accepted(folder):
    saved = {"max_len": 9, "problem_type": "multi_label_classification", "device": "cuda"}
    write(folder, {"tokenizer_config.json": saved})
    stored = sentiment(folder)
    stored.translator.check_declared()
    assert "labels" in run(stored, {"text": "ada"})[0]


def test_tokenizer_config_may_not_contradict_the_tokenizers_file(folder):
    read_tokenizer(folder, None).save(str(folder / "tokenizer.json"))
    write(folder, {"tokenizer_config.json": {"do_lower_case": False}})
    with pytest.raises(InvalidConfig, match=r"do_lower_case is False, but tokenizer\.json"):
        sentiment(folder).translator.check_declared()
    sentiment(folder, tokenizer="tokenizer.json").translator.check_declared()


def test_tokenizer_config_adds_tokens_and_splits_special_ones(folder):
    assert read_tokenizer(folder, None).encode("[SEP]").ids == [2, 3, 3]
    added = {"11": {"content": "new york", "special": False}}
    saved = {"split_special_tokens": True, "added_tokens_decoder": added}
    write(folder, {"tokenizer_config.json": saved})
    assert read_tokenizer(folder, None).encode("[SEP] New York").ids == [2, 1, 1, 1, 11, 3]


def test_rerankers_score_that_is_not_named_logits_needs_its_activation(folder):
    def reranker(**options):
        return text_model(folder, "reranking", None, specs(output=("FP32", 1)), **options)

    reranker(activation="none").translator.check_declared()
    with pytest.raises(InvalidConfig, match="activation: no file says what output holds"):
        reranker().translator.check_declared()
