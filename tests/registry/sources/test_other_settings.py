"""Tests that another server's settings are refused, not silently dropped."""

import json

import pytest

from batchline.core.errors import InvalidConfig
from tests.registry.sources.prepared import prepared
from tests.support.models import write_files

MLSERVER = {
    "name": "iris",
    "implementation": "mlserver_sklearn.SKLearnModel",
    "max_batch_size": 8,
    "parameters": {"uri": "./model.joblib", "extra": {"predict_fn": "predict_proba"}},
}
DJL = "# Mine\r\nengine = OnnxRuntime\r\n\r\ngpu.maxWorkers=2\r\noption.optLevel: ALL_OPT\r\n"


def mlserver(**changes):
    return {"model-settings.json": json.dumps(MLSERVER | changes)}


@pytest.mark.parametrize("settings", [mlserver(), {"serving.properties": DJL}])
def test_settings_that_change_no_answer_are_passed_over(tmp_path, settings):
    files, _ = prepared(write_files(tmp_path, {"model.onnx": b""} | settings))
    assert "model.onnx" in files


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (
            {"MAR-INF/MANIFEST.json": json.dumps({"model": {"handler": "image_classifier"}})},
            "MANIFEST.json: cannot honour the handler 'image_classifier'; .* `translator: raw`",
        ),
        (
            {"serving.properties": f"{DJL}translatorFactory=a.B\napplySoftmax=true"},
            "cannot honour translatorFactory, applySoftmax;",
        ),
        (mlserver(implementation="models.Scaled"), "the implementation 'models.Scaled';"),
        (
            mlserver(parameters={"extra": {"predict_fn": "transform"}}),
            "parameters.extra.predict_fn",
        ),
        (mlserver(threshold=0.3), "cannot honour threshold;"),
        ({"model-settings.json": "[1]"}, "model-settings.json: cannot be read"),
    ],
)
def test_other_settings_are_refused_until_a_translator_is_declared(tmp_path, settings, named):
    folder = write_files(tmp_path, {"model.onnx": b""} | settings)
    with pytest.raises(InvalidConfig, match=named):
        prepared(folder)
    assert prepared(folder, config={"translator": "raw"})[1].translator.name == "raw"
