"""Builds an OpenAPI 3.1 document from a list of operations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from batchline.codecs.native.errors import STATUS
from batchline.core.names import NAME_PATTERN
from batchline.path_prefix import PREFIX

Schema = dict[str, Any]
# From a media type to a Schema, or to a type that msgspec knows.
Content = Mapping[str, Any]

JSON = "application/json"
BINARY: Schema = {"type": "string", "format": "binary"}
TEXT: Schema = {"type": "string"}
KEY_SCHEME: Schema = {"type": "http", "scheme": "bearer"}

_NAME = {"type": "string", "pattern": f"^{NAME_PATTERN}$"}
_TARGET = f"(?:{NAME_PATTERN}|[0-9]{{1,9}})"
_REF = {"type": "string", "pattern": f"^{NAME_PATTERN}(?:@{_TARGET})?$"}
_IN_PATH: dict[str, Schema] = {
    "model": _NAME,
    "alias": _NAME,
    "ref": _REF | {"description": "`name`, `name@alias` or `name@3`"},
    "version": {"type": "string", "pattern": f"^{_TARGET}$", "description": "A number or an alias"},
    "number": {"type": "integer", "minimum": 1, "maximum": 999_999_999},
}
_SEGMENT = {"type": "string", "minLength": 1}
_PHRASES = {201: "Created", 202: "Accepted, and not yet done", 302: "Moved", 503: "Not ready"}


class ErrorDetail(TypedDict):
    """What went wrong. `path` names the place in an item, where there is one."""

    code: Literal[tuple(STATUS)]  # type: ignore[valid-type]
    message: str
    path: NotRequired[str]


class Refusal(TypedDict):
    """The reply to a request that failed as a whole."""

    error: ErrorDetail


@dataclass(frozen=True)
class Operation:
    """One method of one route, as the schema describes it.

    `text` is a summary, which an empty line and a description may follow. A `public` operation
    needs no key.
    """

    method: str
    path: str
    text: str
    replies: Mapping[int, Content]
    body: Content = field(default_factory=dict)
    query: Mapping[str, Any] = field(default_factory=dict)
    # From a name to what it means.
    headers: Mapping[str, str] = field(default_factory=dict)
    error: Content = field(default_factory=lambda: {JSON: Refusal})
    # Names among the document's examples: of the JSON body, and of the reply.
    examples: tuple[Sequence[str], Sequence[str]] = ((), ())
    tag: str = ""
    public: bool = False


def document(info: Schema, operations: Sequence[Operation], **components: Schema) -> Schema:
    """Return the document. `components` are those that the operations' own schemas refer to."""
    paths: Schema = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _operation(operation)
    holders = [h for h in _holders(paths) if not isinstance(h["schema"], dict)]
    schemas, shared = schemas_of([holder["schema"] for holder in holders])
    for holder, schema in zip(holders, schemas, strict=True):
        holder["schema"] = schema
    components["schemas"] = shared | components.get("schemas", {})
    components["securitySchemes"] = {"key": KEY_SCHEME}
    return {
        "openapi": "3.1.0",
        "info": info,
        **({"servers": [{"url": PREFIX}]} if PREFIX else {}),
        "security": [{"key": []}],
        "tags": [{"name": tag} for tag in dict.fromkeys(each.tag for each in operations)],
        "paths": paths,
        "components": components,
    }


def schemas_of(types: Sequence[Any]) -> tuple[list[Schema], Schema]:
    """Return the schema of each type, and by name the components that those schemas refer to."""
    schemas, shared = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    return _portable(list(schemas)), _portable(shared)


def operation_id(method: str, path: str) -> str:
    """Return an operation's id, such as `get_api_v1_models_model`."""
    return "_".join(re.findall(r"\w+", f"{method} {path}")).lower()


def path_parameters(path: str) -> dict[str, Schema]:
    """Return the schema of each `{name}` in the path."""
    return {name: _IN_PATH.get(name, _SEGMENT) for name in re.findall(r"\{(\w+)\}", path)}


def reply_description(status: int) -> str:
    """Return the few words that describe a reply with this status."""
    return _PHRASES.get(status, "Done")


def error_replies(content: Content) -> Schema:
    """Return an operation's 4XX and 5XX replies, both with this content."""
    return {
        "4XX": _reply("The request was refused, or no item was valid", content),
        "5XX": _reply("The server or the model could not answer", content),
    }


def named(name: str) -> Schema:
    """Return a reference to the component with this name."""
    return {"$ref": f"#/components/schemas/{name}"}


def record(required: Schema, optional: Schema | None = None) -> Schema:
    """Return the schema of an object with these properties and no other."""
    properties = required | (optional or {})
    shape = {"type": "object", "properties": properties, "additionalProperties": False}
    return shape | ({"required": list(required)} if required else {})


def nullable(schema: Schema) -> Schema:
    """Return a schema that also allows null."""
    return {"anyOf": [schema, {"type": "null"}]}


def plain(text: str) -> str:
    """Escape users' text for a description, which tools read as Markdown."""
    return re.sub(r"([\\`*_\[\]<>&#~|])", r"\\\1", text)


def _operation(operation: Operation) -> Schema:
    summary, _, description = operation.text.partition("\n\n")
    in_body, in_reply = operation.examples
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": schema}
        for name, schema in path_parameters(operation.path).items()
    ]
    parameters += [{"name": n, "in": "query", "schema": s} for n, s in operation.query.items()]
    parameters += [
        {"name": name, "in": "header", "description": text, "schema": TEXT}
        for name, text in operation.headers.items()
    ]
    replies = {
        str(status): _reply(reply_description(status), content, in_reply)
        for status, content in operation.replies.items()
    }
    if not operation.public:
        replies |= error_replies(operation.error)
    fields = {
        "operationId": operation_id(operation.method, operation.path),
        "tags": [operation.tag],
        "summary": " ".join(summary.split()),
        "description": description,
        "parameters": parameters,
        "requestBody": operation.body
        and {"required": True, "content": _content(operation.body, in_body)},
        "responses": replies,
    }
    security: Schema = {"security": []} if operation.public else {}
    return {name: value for name, value in fields.items() if value} | security


def _reply(description: str, content: Content, examples: Sequence[str] = ()) -> Schema:
    shown = {"content": _content(content, examples)} if content else {}
    return {"description": description, **shown}


def _content(content: Content, examples: Sequence[str]) -> Schema:
    media = {kind: {"schema": schema} for kind, schema in content.items()}
    if examples and JSON in media:
        media[JSON]["examples"] = {e: {"$ref": f"#/components/examples/{e}"} for e in examples}
    return media


def _holders(paths: Schema) -> Iterator[Schema]:
    """Yield every parameter and media type in `paths`. Each has a `schema`."""
    for methods in paths.values():
        for operation in methods.values():
            yield from operation.get("parameters", ())
            for message in (operation.get("requestBody", {}), *operation["responses"].values()):
                yield from message.get("content", {}).values()


def _portable(schema: Any) -> Any:
    """Return the schema with Python's anchors in patterns spelled as JavaScript's."""
    if isinstance(schema, list):
        return [_portable(inner) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(pattern := schema.get("pattern"), str):
        return schema | {"pattern": pattern.replace(r"\A", "^").replace(r"\Z", "$")}
    return {name: _portable(inner) for name, inner in schema.items()}
