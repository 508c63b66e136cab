"""The table of transformers tasks, and how a model's task is recognised."""

from typing import get_args

import pytest

from batchline.core.config.runtime_options import Task
from batchline.core.config.version_config import Choice
from batchline.core.errors import InvalidConfig
from batchline.translators import option_types

pytestmark = [pytest.mark.heavy, pytest.mark.small]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def tasks(transformers):
    from workers.runtimes.transformers import tasks

    return tasks


def test_option_offers_exactly_the_tasks_of_the_table(tasks):
    assert sorted(get_args(Task)) == sorted(tasks.TASKS)


def test_each_task_has_a_translator_unless_it_generates(tasks):
    for name, task in tasks.TASKS.items():
        assert (name in option_types()) != task.generates, name


@pytest.mark.parametrize(
    ("task", "family", "expected"),
    [
        ("text-classification", "bert", "BertForSequenceClassification"),
        ("reranking", "bert", "BertForSequenceClassification"),
        ("token-classification", "bert", "BertForTokenClassification"),
        ("text-embedding", "bert", "BertModel"),
        ("text-embedding", "t5", "T5EncoderModel"),
        ("image-classification", "vit", "ViTForImageClassification"),
        ("object-detection", "yolos", "YolosForObjectDetection"),
        ("image", "vit", "ViTModel"),
        ("text-generation", "gpt2", "GPT2LMHeadModel"),
        ("text-generation", "t5", "T5ForConditionalGeneration"),
    ],
)
def test_task_finds_its_class_for_a_family(transformers, tasks, task, family, expected):
    config = transformers.AutoConfig.for_model(family)
    assert tasks.TASKS[task].model_class(config).__name__ == expected


@pytest.mark.parametrize(("task", "family"), [("image", "bert"), ("text-embedding", "vit")])
def test_model_that_takes_another_input_cannot_do_the_task(transformers, tasks, task, family):
    with pytest.raises(InvalidConfig, match=f"a {family} model cannot do {task}"):
        tasks.TASKS[task].model_class(transformers.AutoConfig.for_model(family))


@pytest.mark.parametrize(
    ("architecture", "file", "expected"),
    [
        ("BertForSequenceClassification", None, "text-classification"),
        ("BertForTokenClassification", "modules.json", "token-classification"),
        ("DeiTForImageClassification", None, "image-classification"),
        ("DetrForObjectDetection", None, "object-detection"),
        ("BertModel", None, "text-embedding"),
        ("BertForMaskedLM", "modules.json", "text-embedding"),
        ("ViTModel", "preprocessor_config.json", "image"),
        ("GPT2LMHeadModel", None, "text-generation"),
        ("MarianMTModel", None, "text-generation"),
        ("Qwen3ForCausalLM", None, "text-generation"),
        ("Qwen3ForCausalLM", "modules.json", "text-embedding"),
    ],
)
def test_task_is_recognised(transformers, tasks, tmp_path, architecture, file, expected):
    if file:
        (tmp_path / file).touch()
    config = transformers.BertConfig(architectures=[architecture])
    assert tasks.recognise_task(config, tmp_path, None).name == expected


@pytest.mark.parametrize(
    ("label", "translator", "expected"),
    [
        ("LABEL_0", None, "reranking"),
        ("toxic", None, "text-classification"),
        ("LABEL_0", Choice("text-classification"), "text-classification"),
        ("toxic", Choice("reranking"), "reranking"),
    ],
)
def test_one_label_may_mean_a_reranker(transformers, tasks, tmp_path, label, translator, expected):
    saved_as = ["BertForSequenceClassification"]
    config = transformers.BertConfig(architectures=saved_as, id2label={0: label})
    assert tasks.recognise_task(config, tmp_path, translator).name == expected


def test_unknown_architecture_is_refused_with_the_choices(transformers, tasks, tmp_path):
    config = transformers.BertConfig(architectures=["BertForQuestionAnswering"])
    with pytest.raises(InvalidConfig, match="ForQuestionAnswering; choose from text-class"):
        tasks.recognise_task(config, tmp_path, None)
