"""The endpoint's serializer works as Django developers expect, also outside a view."""

import gc
import weakref

import pytest
from rest_framework.exceptions import ValidationError

from batchline.codecs.native.errors import error_body
from batchline.core.config.version_config import parse_config
from batchline.core.errors import BadRequest, BatchlineError, Forbidden, TooLarge
from batchline.core.versions import InspectionResult, Version
from inference.api.serializers import InferenceSerializer

CONFIG = parse_config(
    {
        "signature": {
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [2]}],
            "outputs": [{"name": "y", "datatype": "FP32", "shape": [2]}],
            "parameters": [{"name": "k", "type": "integer"}],
        }
    }
)
VERSION = Version("uid", "m", 1, CONFIG, InspectionResult(CONFIG.signature))
ITEM = {"inputs": {"x": [1, 2]}}


def serializer_of(data, **context):
    return InferenceSerializer(data=data, context={"version": VERSION, **context})


def test_every_declared_field_reaches_the_validated_data(settings):
    settings.BATCHLINE_CALLBACK_URLS = ["https://example.com/"]
    options = {
        "parameters": {"k": 3},
        "timeout_ms": 1500,
        "trace": True,
        "callback_url": "https://example.com/done",
    }
    items = [ITEM, {"id": "b", "inputs": {"x": [3, 4]}}]
    data = {"items": items, "outputs": ["y", "y"], **options}
    serializer = serializer_of(data, stored=True)
    assert set(serializer.fields) == set(data)
    assert serializer.is_valid()
    assert serializer.errors == {}
    validated = dict(serializer.validated_data)
    (block,) = validated.pop("items").blocks
    assert (block.tensors["x"].dtype, block.tensors["x"].tolist()) == ("float32", [[1, 2], [3, 4]])
    assert block.parameters == {"k": 3}
    assert validated == {"item_ids": ["0", "b"], "outputs": ("y",), **options}
    assert serializer.data == {"outputs": ["y"], **options}


def test_a_bad_item_is_a_result_and_the_request_stays_valid():
    serializer = serializer_of({"items": [{"inputs": {"x": [1]}}, ITEM]})
    assert serializer.is_valid()
    items = serializer.validated_data["items"]
    assert {index: str(error) for index, error in items.errors.items()} == {
        0: "x: expected shape [2], got [1]"
    }
    assert [list(block.indexes) for block in items.blocks] == [[1]]


@pytest.mark.parametrize(
    ("data", "field", "kind", "text"),
    [
        ({}, "non_field_errors", BadRequest, "the body is empty"),
        ([ITEM], "non_field_errors", BadRequest, "expected an object"),
        ({"items": [ITEM], "colour": 1}, "non_field_errors", BadRequest, "unknown key `colour`"),
        ({"items": [{"inputs": {"x": {1, 2}}}]}, "non_field_errors", BadRequest, "as JSON"),
        ({"items": [ITEM] * 10_001}, "non_field_errors", TooLarge, "10001 items"),
        ({"items": 3}, "items", BadRequest, "expected a list"),
        ({"items": [ITEM | {"id": "a"}] * 2}, "items", BadRequest, "items[1].id: 'a' is also"),
        ({"items": [ITEM], "outputs": ["z"]}, "outputs", BadRequest, "unknown output 'z'"),
        ({"items": [ITEM], "timeout_ms": 0}, "timeout_ms", BadRequest, "at least 1"),
        ({"items": [ITEM], "callback_url": "http://a/"}, "callback_url", Forbidden, "CALLBACK"),
    ],
)
def test_errors_name_the_field_and_keep_the_code_of_the_reply(data, field, kind, text):
    serializer = serializer_of(data, stored=True)
    assert not serializer.is_valid()
    assert list(serializer.errors) == [field]
    (detail,) = serializer.errors[field]
    assert text in detail
    with pytest.raises(ValidationError):
        serializer.is_valid(raise_exception=True)
    with pytest.raises(kind) as raised:
        serializer.checked_request()
    assert error_body(raised.value) == {"error": {"code": detail.code, "message": str(detail)}}


def test_all_fields_report_and_the_first_error_is_the_reply():
    serializer = serializer_of({"items": [ITEM], "outputs": ["z"], "callback_url": ""})
    assert not serializer.is_valid()
    assert list(serializer.errors) == ["outputs", "callback_url"]
    with pytest.raises(BatchlineError, match=r"^outputs: unknown output"):
        serializer.checked_request()


def test_a_serializer_and_its_body_are_freed_without_the_collector():
    gc.disable()
    try:
        serializer = serializer_of({"items": [ITEM], "outputs": ["y"]})
        serializer.checked_request()
        alive = weakref.ref(serializer)
        del serializer
        assert alive() is None
    finally:
        gc.enable()


def test_a_subclass_gets_the_usual_hooks():
    def refuse(data):
        raise ValidationError(f"not in {data['timeout_ms']} ms")

    class Strict(InferenceSerializer):
        class Meta:
            validators = [refuse]

        def validate_timeout_ms(self, value):
            return min(value, 100)

    serializer = Strict(data={"items": [ITEM], "timeout_ms": 500}, context={"version": VERSION})
    assert not serializer.is_valid()
    assert serializer.errors == {"non_field_errors": ["not in 100 ms"]}
