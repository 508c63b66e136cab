"""Validates the body of a native inference request against a version, as a DRF serializer."""

import json
from collections.abc import Mapping
from typing import Any

from rest_framework import serializers
from rest_framework.exceptions import ErrorDetail, ValidationError
from rest_framework.settings import api_settings

from batchline.codecs.native import json_body
from batchline.codecs.native.binary_body import BinaryRequest
from batchline.codecs.native.errors import STATUS
from batchline.core.config.version_config import DAY_MS
from batchline.core.data.checks import check_output_names
from batchline.core.errors import BadRequest, BatchlineError, error_from_code
from batchline.core.versions import Version
from inference.api.bodies import Body, OtherBody
from inference.http.routes import LIMITS
from inference.serving.callbacks import check_callback
from inference.serving.submit import CheckedRequest


class ItemsField(serializers.Field[Any, Any, Any, Any]):
    """Checks all the items against the version's signature at once, with numpy.

    It takes the whole parsed body, because the request's parameters apply to every item. It gives
    two values, `items` and `item_ids`, so it is declared with `source="*"`.
    """

    def to_internal_value(self, data: Body) -> dict[str, Any]:
        version: Version = self.context["version"]
        try:
            if isinstance(data, json_body.NativeRequest):
                items, ids = data.check(version.signature, LIMITS), data.ids
            elif isinstance(data, BinaryRequest):
                items, ids = data.check(version, LIMITS)
            else:
                items = data.check(version)
                ids = [str(index) for index in range(items.count)]
        except BatchlineError as error:
            raise ValidationError(str(error), error.code) from None
        return {"items": items, "item_ids": ids}


class OutputsField(serializers.ListField):
    """Checks that the version has each of the named outputs, and drops repeated names."""

    child = serializers.CharField()

    def to_internal_value(self, data: list[str]) -> Any:
        try:
            return check_output_names(self.context["version"].signature, data)
        except BatchlineError as error:
            raise ValidationError(str(error), error.code) from None


class CallbackField(serializers.URLField):
    """Checks that the request will be stored, and that the server's settings allow the URL."""

    def run_validation(self, data: Any = serializers.empty) -> Any:
        if not isinstance(data, str):
            return super().run_validation(data)
        try:
            check_callback(data, self.context.get("stored", False))
        except BatchlineError as error:
            raise ValidationError(str(error), error.code) from None
        return data


class InferenceSerializer(serializers.Serializer[Any]):
    """Validates a request's items and options against `context["version"]`.

    `data` is a plain dict in the shape of the API's JSON, or a body that `read_body` has parsed.
    Only with `context["stored"]` may the request have a callback.

    A bad item does not make the request invalid, because its neighbours still run: its error is in
    `validated_data["items"].errors`. `errors` holds what refuses the whole request, with the API's
    error codes. Options that the request leaves out or empty are absent from `validated_data`.
    """

    items = ItemsField(source="*", write_only=True)
    outputs = OutputsField(required=False, allow_null=True)
    parameters = serializers.DictField(required=False, allow_null=True)
    timeout_ms = serializers.IntegerField(
        required=False, allow_null=True, min_value=1, max_value=DAY_MS
    )
    trace = serializers.BooleanField(required=False)
    callback_url = CallbackField(required=False, allow_null=True)

    def to_internal_value(self, data: Any) -> dict[str, Any]:
        """Parse the data if it is a dict, and run each field that the request gives a value for.

        DRF's own loop would first build every declared field anew, which takes ten times as long
        as checking a small request. Shallow copies do here, and form no cycle that keeps the body.
        """
        try:
            given = _given_values(_parsed(data))
        except BatchlineError as error:
            name = (error.path or "").partition("[")[0].partition(".")[0]
            key = name if name in self._declared_fields else api_settings.NON_FIELD_ERRORS_KEY
            raise ValidationError({key: [str(error)]}, error.code) from None
        values: dict[str, Any] = {}
        errors: dict[str, Any] = {}
        for name, value in given.items():
            declared = self._declared_fields[name]
            field = object.__new__(type(declared))
            field.__dict__ = {**declared.__dict__, "parent": self}
            try:
                checked = field.run_validation(value)
                if hook := getattr(self, f"validate_{name}", None):
                    checked = hook(checked)
            except ValidationError as error:
                errors[name] = error.detail
            else:
                values |= checked if field.source == "*" else {name: checked}
        if errors:
            raise ValidationError(errors)
        return values

    def run_validators(self, value: Any) -> None:
        """Run the validators across fields. With none, skip DRF's building of every field."""
        if self.validators:
            super().run_validators(value)

    def checked_request(self) -> CheckedRequest:
        """Return the validated data as `submit` takes it, or raise the first error."""
        if not self.is_valid():
            first: ErrorDetail = next(iter(self.errors.values()))[0]
            code = str(first.code) if first.code in STATUS else BadRequest.code
            raise error_from_code(code, str(first))
        data = self.validated_data
        return CheckedRequest(
            data["items"],
            data.get("outputs", ()),
            data.get("timeout_ms"),
            data["item_ids"],
            data.get("trace", False),
            callback_url=data.get("callback_url", ""),
        )


def _parsed(data: Any) -> Body:
    """Return `data` as a parsed body. A dict is read as JSON, so the same rules apply to it."""
    if isinstance(data, Body):
        return data
    if isinstance(data, Mapping) and not data:
        raise BadRequest(f"the body is empty; {json_body.EXPECTED}")
    try:
        text = json.dumps(data, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"the data cannot be written as JSON: {error}") from None
    return json_body.read_request(text.encode(), LIMITS)


def _given_values(body: Body) -> dict[str, Any]:
    """Return each field's value in a parsed body, without the options that are left out."""
    options = body.document if isinstance(body, BinaryRequest) else body
    given: dict[str, Any] = {"items": body}
    if options.outputs:
        given["outputs"] = options.outputs
    if options.parameters:
        given["parameters"] = options.parameters
    if options.timeout_ms:
        given["timeout_ms"] = options.timeout_ms
    if not isinstance(options, OtherBody) and options.trace:
        given["trace"] = True
    if options.callback_url is not None:
        given["callback_url"] = options.callback_url
    return given
