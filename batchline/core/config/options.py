"""Parses plain data into checked, frozen structs, with errors that name the place."""

import re
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from batchline.core.errors import InvalidConfig

T = TypeVar("T")


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base class of everything that a user configures. Unknown keys are errors.

    Limits and help texts go in `Annotated[..., msgspec.Meta(...)]`. Rules between fields go in
    `__post_init__`, which raises ValueError.
    """


def parse_options(data: object, kind: type[T], path: str = "") -> T:
    """Convert `data` to `kind`, or raise InvalidConfig. `path` is its place in the config."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        message, place = explain(error)
        unknown = re.fullmatch(r"unknown key `(.*)`", message)
        if unknown and (close := get_close_matches(unknown[1], _keys_at(kind, place), 1, 0.7)):
            message += f"; did you mean `{close[0]}`?"
        raise InvalidConfig(message, f"{path}{place}".lstrip(".") or None) from error


def explain(error: msgspec.MsgspecError) -> tuple[str, str]:
    """Split msgspec's message into its cause and its place, such as `.items[3].id`."""
    match = re.fullmatch(r"(.*) - at (?:`key` in )?`\$(.*)`", str(error), re.DOTALL)
    message, place = match.groups() if match else (str(error), "")
    message = message.replace("Object contains unknown field", "unknown key")
    message = message.replace("Object missing required field", "missing key")
    return (message[:1].lower() + message[1:])[:400], place


def to_data(options: object) -> Any:
    """Convert options to plain data that `parse_options` reads back. Defaults are left out."""
    return msgspec.json.decode(msgspec.json.encode(options))


def _keys_at(kind: type, place: str) -> list[str]:
    """Return the keys that a `kind` may have at `place`, such as `.signature.inputs[0]`."""
    fields = _fields(inspect.type_info(kind))
    for name in re.findall(r"\.(\w+)", place):
        fields = _fields(fields.get(name))
    return list(fields)


def _fields(kind: inspect.Type | None) -> dict[str, inspect.Type]:
    """Return the fields of a struct, or of the structs that a list or a union holds."""
    match kind:
        case inspect.StructType(fields=fields):
            return {field.encode_name: field.type for field in fields}
        case inspect.Metadata(type=inner) | inspect.CollectionType(item_type=inner):
            return _fields(inner)
        case inspect.UnionType(types=members):
            return {name: inner for member in members for name, inner in _fields(member).items()}
    return {}
