"""`full_clean()` on a version applies the rules of registration."""

import json

import pytest
from django.core.exceptions import ValidationError

from batchline.core.config.version_config import parse_config
from batchline.core.errors import InvalidConfig
from registry.versions import publish
from tests.support.models import write_files

X = {"name": "x", "datatype": "FP32", "shape": [2]}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"signature": {"inputs": [X | {"datatype": "FP33"}]}}, "signature.inputs[0].datatype"),
        ({"signature": {"inputs": [X | {"min": 2, "max": 1}]}}, "min 2 is above max 1"),
        ({"signature": {"inputs": [X, X]}}, "2 inputs are named 'x'"),
        ({"translator": {"name": "imgae"}}, "unknown translator 'imgae'"),
        ({"translator": {"name": "image", "options": {"size": 3}}}, "unknown key `size`"),
        ({"batchifier": {"name": "heap"}}, "heap"),
        ({"runtime_options": {"colour": 1}}, "unknown key `colour`"),
    ],
)
def test_a_bad_config_is_refused_in_the_words_of_registration(ready, onnx_file, config, reason):
    version = ready()
    version.config_json = json.dumps(config)
    with pytest.raises(ValidationError) as cleaned:
        version.full_clean()
    with pytest.raises(InvalidConfig) as registered:
        publish.create_version("m", onnx_file.parent, parse_config(config))
    assert cleaned.value.messages == [str(registered.value)]
    assert reason in str(registered.value)


def test_a_config_that_is_no_json_is_refused(ready):
    version = ready()
    version.config_json = "{"
    with pytest.raises(ValidationError, match="not valid JSON"):
        version.full_clean()


def test_ready_pending_and_failed_versions_are_clean(ready, onnx_file):
    ready().full_clean()
    version = publish.create_version("m", onnx_file.parent, parse_config({}))
    version.full_clean()
    publish.mark_failed(version, "it did not load")
    version.refresh_from_db()
    assert version.artifact is None
    version.full_clean()


def test_a_versions_code_does_not_run(tmp_path):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"
    write_files(tmp_path / "code", {"model.py": code, "translator.py": code})
    config = parse_config({"translator": {"name": "python", "options": {"any": 1}}})
    publish.create_version("m", tmp_path / "code", config, trust_code=True).full_clean()
    assert not marker.exists()
