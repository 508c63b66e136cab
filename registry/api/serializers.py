"""Defines the bases of the serializers that validate JSON bodies and forms."""

from typing import Annotated, Any, Literal

import msgspec
from rest_framework import serializers
from rest_framework.fields import empty
from rest_framework.settings import api_settings

from batchline.core.config.options import Options, parse_options
from batchline.core.errors import BadRequest
from registry.api.fields import TypedField


class StrictSerializer(serializers.Serializer[Any]):
    """A serializer that refuses unknown keys and converts no value: "1" is not a number.

    DRF's fields do both the other way, so the body is first checked against the fields' JSON types.
    That check stops at the first problem, and words it as it would in a version's config.
    """

    def run_validation(self, data: Any = empty) -> Any:
        keys = [
            (name, json_type(field), msgspec.NODEFAULT if field.required else msgspec.UNSET)
            for name, field in self.fields.items()
        ]
        try:
            parse_options(data, msgspec.defstruct("Body", keys, bases=(Options,), kw_only=True))
        except BadRequest as error:
            raise as_validation_error(error) from error
        return super().run_validation(data)


class StrictFormSerializer(serializers.Serializer[Any]):
    """A serializer of a multipart form that refuses unknown fields, and files in place of text."""

    file_fields: tuple[str, ...] = ()

    def to_internal_value(self, data: Any) -> Any:
        for name, values in data.lists():
            if name not in self.fields:
                expected = ", ".join(self.fields)
                raise serializers.ValidationError(
                    {name[:80]: [f"unknown field; expected {expected}"]}
                )
            if name not in self.file_fields and not all(isinstance(v, str) for v in values):
                raise serializers.ValidationError({name: ["expected text, got a file"]})
        return super().to_internal_value(data)


def as_validation_error(error: BadRequest) -> serializers.ValidationError:
    """Return the error as DRF's, under its path, so that it reaches `serializer.errors`."""
    place = error.path or api_settings.NON_FIELD_ERRORS_KEY
    return serializers.ValidationError({place: [error.message]})


def json_type(field: serializers.Field[Any, Any, Any, Any]) -> Any:
    """Return the msgspec type of the JSON values that the field takes, with their limits."""
    kind: Any
    match field:
        case TypedField():
            return field.annotation
        case serializers.BooleanField():
            kind = bool
        case serializers.IntegerField():
            low: Any = field.min_value
            high: Any = field.max_value
            kind = Annotated[int, msgspec.Meta(ge=low, le=high)]
        case serializers.CharField():
            kind = Annotated[str, msgspec.Meta(max_length=field.max_length)]
        case serializers.ChoiceField():
            kind = Literal[tuple(field.choices)]
        case serializers.ListField():
            kind = list[json_type(field.child)]  # type: ignore[misc]
            kind = Annotated[kind, msgspec.Meta(max_length=field.max_length)]
        case _:
            raise TypeError(f"a {type(field).__name__} has no known JSON type; use a TypedField")
    return kind | None if field.allow_null else kind
