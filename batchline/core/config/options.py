"""Parses plain data into checked, frozen structs, with errors that name the place."""

import re
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from batchline.core.config.parser_messages import plain_words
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
        if unknown and (close := get_close_matches(unknown[1], _fields_at(kind, place), 1, 0.7)):
            message += f"; did you mean `{close[0]}`?"
        if message.endswith("number, got text") and (text := _text_at(data, place)):
            message = f"{message.removesuffix('text')}the text {text[:40]!r}"
            if re.fullmatch(r"-?\d+([,.' ]\d+)+", text):
                message += "; write it with no separator between thousands, as 1000 or 0.5"
        elif message.endswith("not one of the choices") and (choices := _choices_at(kind, place)):
            message = f"{message.removesuffix('the choices')}{', '.join(choices)}"
        raise InvalidConfig(message, f"{path}{place}".lstrip(".") or None) from error


def explain(error: Exception) -> tuple[str, str]:
    """Return the cause of msgspec's error in plain words, and its place, such as `.items[3].id`."""
    match = re.fullmatch(r"(.*) - at (?:`key` in )?`\$(.*)`", str(error), re.DOTALL)
    message, place = match.groups() if match else (str(error), "")
    return plain_words(message[:400]), place


def error_text(error: Exception) -> str:
    """Return the place and the cause of msgspec's error as one text."""
    message, place = explain(error)
    return f"{place.lstrip('.')}: {message}" if place else message


def to_data(options: object) -> Any:
    """Convert options to plain data that `parse_options` reads back. Defaults are left out."""
    return msgspec.json.decode(msgspec.json.encode(options))


def _text_at(data: Any, place: str) -> str:
    """Return the text that `data` has at `place`, or "" if the place cannot be followed."""
    try:
        for key, index in re.findall(r"\.(\w+)|\[(.*?)]", place):
            data = data[key or int(index)]
    except (LookupError, TypeError, ValueError):
        return ""
    return data if isinstance(data, str) else ""


def _choices_at(kind: type, place: str) -> list[str]:
    """Return the values that a `kind` may have at `place`, if they are a fixed few."""
    parent, _, name = place.rpartition(".")
    match _fields_at(kind, parent).get(name):
        case inspect.Metadata(type=inspect.LiteralType(values=values)):
            return list(map(str, values))
        case inspect.LiteralType(values=values):
            return list(map(str, values))
        case inspect.EnumType(cls=members):
            return [str(member.value) for member in members]
    return []


def _fields_at(kind: type, place: str) -> dict[str, inspect.Type]:
    """Return the fields that a `kind` may have at `place`, such as `.signature.inputs[0]`."""
    fields = _fields(inspect.type_info(kind))
    for name in re.findall(r"\.(\w+)", place):
        fields = _fields(fields.get(name))
    return fields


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
