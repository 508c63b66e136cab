"""Defines the serializer fields that the management API needs beyond DRF's own."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any

import msgspec
from django.core.files.uploadedfile import UploadedFile
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.fields import empty

from batchline.core.config.options import parse_options
from batchline.core.errors import InvalidConfig

Moment = Annotated[datetime, msgspec.Meta(tz=True)]
# A string sets a tag, and null removes it.
TagChanges = dict[str, str | None]
MAX_NUMBER = 999_999_999


class TextField(serializers.CharField):
    """Takes any string as it is, even an empty one. The service that uses it has the rules."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_blank=True, trim_whitespace=False, **kwargs)
        # DRF also refuses NUL, which the services replace or refuse in their own words.
        self.validators = [each for each in self.validators if hasattr(each, "limit_value")]


class NamesField(serializers.ListField):
    """Takes a list of model names."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(child=TextField(), max_length=1000, **kwargs)


class RepeatedField(serializers.ListField):
    """Takes the texts that a query repeats under one name. DRF's own also reads `name[0]`."""

    child = TextField()

    def get_value(self, dictionary: Any) -> Any:
        return dictionary.getlist(self.field_name)


class TypedField(serializers.Field[Any, Any, Any, Any]):
    """Takes a value of any type that msgspec knows, such as that of a config's option.

    The type alone says whether null is allowed.
    """

    def __init__(self, annotation: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.annotation = annotation

    def __deepcopy__(self, memo: Any) -> "TypedField":
        # Each serializer copies its fields with their arguments, and a msgspec.Meta has no copy.
        return TypedField(self.annotation, **vars(self)["_kwargs"])

    def get_value(self, dictionary: Mapping[Any, Any]) -> Any:
        # DRF would take a query's empty value for an absent one.
        return dictionary.get(str(self.field_name), empty)

    def run_validation(self, data: Any = empty) -> Any:
        return self.to_internal_value(data) if data is None else super().run_validation(data)

    def to_internal_value(self, data: Any) -> Any:
        try:
            return parse_options(data, self.annotation)
        except InvalidConfig as error:
            raise serializers.ValidationError(error.message) from error

    def to_representation(self, value: Any) -> Any:
        return msgspec.to_builtins(value)


class FormFlagField(serializers.BooleanField):
    """Takes `true`, `false`, `1` or `0`. DRF's own also takes `yes`, `on` and an empty value."""

    def get_value(self, dictionary: Mapping[Any, Any]) -> Any:
        return dictionary.get(self.field_name, self.default)

    def to_internal_value(self, data: Any) -> bool:
        try:
            return msgspec.convert(data, bool, strict=False)
        except msgspec.ValidationError:
            raise serializers.ValidationError("expected true or false") from None


class QueryFlagField(serializers.BooleanField):
    """Takes a flag in a query: `true` and `1` turn it on, and anything else leaves it off."""

    def to_internal_value(self, data: Any) -> bool:
        return data in ("true", "1")


@extend_schema_field({"type": "array", "items": {"type": "string", "format": "binary"}})
class UploadsField(serializers.Field[Any, Any, Any, Any]):
    """Takes the files that a multipart form sends under one name. There may be none."""

    default_error_messages = {
        "invalid": "expected an uploaded file, got text; with curl, write {name}=@PATH"
    }

    def get_value(self, dictionary: Any) -> Any:
        return dictionary.getlist(self.field_name)

    def to_internal_value(self, data: list[Any]) -> list[Any]:
        if not all(isinstance(each, UploadedFile) for each in data):
            self.fail("invalid", name=self.field_name)
        return data
