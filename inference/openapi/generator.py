"""The schema of the whole API."""

from functools import cache
from importlib.metadata import version
from typing import Any

from drf_spectacular.generators import SchemaGenerator

from inference.openapi import declared, native, protocols
from inference.openapi.document import Schema, document


@cache
def whole_document() -> Schema:
    info = {
        "title": "batchline",
        "version": version("batchline"),
        "description": "Press Authorize and give an API key to send requests from this page. "
        "For one version's real inputs and examples, open `/api/docs/?model=NAME`.",
    }
    ours = sorted(
        declared.operations(), key=lambda each: not each.path.startswith("/api/v1/models")
    )
    operations = [*native.operations(None, "{ref}"), *ours, *protocols.operations()]
    return document(info, operations, schemas=native.schemas(None))


class Generator(SchemaGenerator):
    """drf-spectacular's own reads serializers, and most routes here have none."""

    def get_schema(self, request: Any = None, public: bool = False) -> Schema:
        return whole_document()
