"""Tells drf-spectacular how to describe the management API's viewsets.

Django's settings name `AutoSchema`. The extensions register themselves on import.
"""

# Most of drf-spectacular's extension API has no annotations.
# mypy: allow-untyped-calls

from typing import Any, is_typeddict

import msgspec
from drf_spectacular import openapi
from drf_spectacular.extensions import (
    OpenApiAuthenticationExtension,
    OpenApiSerializerExtension,
    OpenApiSerializerFieldExtension,
)
from drf_spectacular.plumbing import ComponentIdentity, ResolvedComponent
from drf_spectacular.utils import OpenApiParameter

from inference.openapi import document
from inference.openapi.document import Schema
from registry.api.access import CanManage, KeyAuthentication
from registry.api.fields import TypedField
from registry.api.serializers import StrictSerializer


class AutoSchema(openapi.AutoSchema):
    """Gives a viewset's operations the same ids, path parameters and errors as all other routes."""

    def get_operation_id(self) -> str:
        return document.operation_id(self.method, self.path)

    def get_summary(self) -> str:
        """Return the action's docstring, on one line."""
        return " ".join(super().get_description().split())

    def get_description(self) -> str:  # type: ignore[override]
        manages = CanManage in self.view.permission_classes
        return "Needs a key with the scope `manage`." if manages else ""

    def get_override_parameters(self) -> list[Any]:
        in_path = document.path_parameters(self.path)
        return [OpenApiParameter(name, schema, "path") for name, schema in in_path.items()]

    def get_operation(self, *args: Any, **kwargs: Any) -> Schema:
        operation = super().get_operation(*args, **kwargs) or {}
        if "requestBody" in operation:
            # An empty body is not JSON, even where every key is optional.
            operation["requestBody"]["required"] = True
        for status, reply in operation["responses"].items():
            reply["description"] = document.reply_description(int(status))
        refusal = self.resolve_serializer(document.Refusal, "response").ref  # type: ignore[arg-type]
        operation["responses"] |= document.error_replies({document.JSON: refusal})
        return operation


class KeyScheme(OpenApiAuthenticationExtension):
    """Describes an API key as a bearer token."""

    target_class = KeyAuthentication
    name = "key"

    def get_security_definition(self, auto_schema: Any) -> Schema:
        return document.KEY_SCHEME


class StrictSerializerSchema(OpenApiSerializerExtension):
    """Says that a `StrictSerializer` refuses unknown keys."""

    target_class = StrictSerializer
    match_subclasses = True

    def map_serializer(self, auto_schema: Any, direction: Any) -> Schema:
        schema: Schema = auto_schema._map_serializer(self.target, direction, bypass_extensions=True)
        return schema | {"additionalProperties": False}


class TypedFieldSchema(OpenApiSerializerFieldExtension):
    """Describes a `TypedField` by its type."""

    target_class = TypedField

    def map_serializer_field(self, auto_schema: Any, direction: Any) -> Schema:
        return msgspec.json.schema(self.target.annotation)


class TypedDictSchema(OpenApiSerializerExtension):
    """Lets a TypedDict stand for a reply's serializer, so that its shape is written only once."""

    @classmethod
    def _matches(cls, target: Any) -> bool:
        return is_typeddict(target)

    def get_name(self, auto_schema: Any, direction: Any) -> str:
        return str(self.target.__name__)

    def get_identity(self, auto_schema: Any, direction: Any) -> Any:
        # One TypedDict may be a reply and also a part of another, where only its name is known.
        return ComponentIdentity(self.target.__name__)

    def map_serializer(self, auto_schema: Any, direction: Any) -> Schema:
        _, schemas = document.schemas_of([self.target])
        own: Schema = schemas.pop(self.target.__name__)
        for name, schema in schemas.items():
            auto_schema.registry.register_on_missing(
                ResolvedComponent(name, ResolvedComponent.SCHEMA, schema, ComponentIdentity(name))
            )
        return own
