"""Text models as MLflow itself saves them keep their prompt and their settings, or are refused."""

import shutil

import pytest

from batchline.core.config.options import to_data
from batchline.core.config.version_config import parse_config
from batchline.core.errors import BatchlineError
from registry.sources import prepare
from tests.support.inspected import loaded

pytestmark = [pytest.mark.heavy, pytest.mark.small]


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.transformers
    import transformers

    from tests.support.tiny_transformers import tiny_bert

    # MLflow would ask the hub for the model's card and its revision.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def save(**added):
        pipeline = transformers.pipeline("text-classification", str(tiny_bert(tmp_path / "bert")))
        if "prompt_template" in added:
            pipeline = transformers.pipeline("feature-extraction", str(tmp_path / "bert"))
        mlflow.transformers.save_model(pipeline, tmp_path / "saved", pip_requirements=[], **added)
        return pipeline

    return save


def answer(folder, row, **config):
    with prepare([folder], parse_config(config)) as source:
        # A worker has copies, and MLflow follows no link.
        copy = shutil.copytree(source.folder, folder.with_name("stored"))
    return loaded(copy, to_data(source.config)).run(row)[0]


def test_model_with_nothing_added_gives_its_pipelines_answer(save, tmp_path):
    (expected,) = save()("big cats")
    served = answer(tmp_path / "saved", {"text": "big cats"})
    assert served["labels"][0] == expected["label"]
    assert served["scores"][0] == pytest.approx(expected["score"], abs=1e-4)


def test_prompt_template_is_refused_by_name(save, tmp_path):
    save(prompt_template="query: {prompt}")
    with pytest.raises(BatchlineError, match="cannot honour prompt_template; set runtime: mlflow"):
        answer(tmp_path / "saved", {"text": "big cats"})


def test_model_config_is_refused_by_name_and_applied_through_mlflow(save, tmp_path):
    pipeline = save(model_config={"function_to_apply": "none"})
    with pytest.raises(BatchlineError, match=r"cannot honour model_config\.function_to_apply"):
        answer(tmp_path / "saved", {"text": "big cats"})
    (expected,) = pipeline("big cats", function_to_apply="none")
    served = answer(tmp_path / "saved", {"x": "big cats"}, runtime="mlflow")
    assert served["score"] == pytest.approx(expected["score"], abs=1e-4)
