"""Adds the routes that drf-spectacular cannot read to its schema. Django's settings name these."""

from importlib.metadata import version
from typing import Any

from inference.openapi import native, protocols
from inference.openapi.document import Schema, document


def choose_endpoints(endpoints: list[Any]) -> list[Any]:
    """Drop the optional slash from each path, and leave out the views that `native` describes.

    The registry's routes come before those of jobs and the control room.
    """
    described = {operation.path for operation in native.operations(None, "{ref}")}
    trimmed = [(path.removesuffix("/"), *rest) for path, *rest in endpoints]
    kept = [endpoint for endpoint in trimmed if endpoint[0] not in described]
    return sorted(kept, key=lambda endpoint: not endpoint[-1].cls.__module__.startswith("registry"))


def add_other_routes(result: Schema, **_: Any) -> Schema:
    """Put the native inference routes before the viewsets, and other servers' protocols after."""
    info = result["info"] | {"version": version("batchline")}
    first = native.operations(None, "{ref}")
    whole = document(
        info,
        [*first, *protocols.operations()],
        schemas=native.schemas(None),
        examples=native.examples_of_any_version(),
    )
    # A dict keeps each path where it first appears.
    paths = dict.fromkeys(operation.path for operation in first) | result["paths"] | whole["paths"]
    tags = [tag for path in paths.values() for each in path.values() for tag in each["tags"]]
    whole["components"]["schemas"] |= result["components"]["schemas"]
    return whole | {"paths": paths, "tags": [{"name": tag} for tag in dict.fromkeys(tags)]}
