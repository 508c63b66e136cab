"""Plain data to checked, frozen structs."""

import re
from typing import Any, TypeVar

import msgspec

from batchline.core.errors import InvalidConfig

T = TypeVar("T")


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Base of everything a user configures. Unknown keys are errors.

    Limits and help texts go in `Annotated[..., msgspec.Meta(...)]`; rules between fields go in
    `__post_init__`, which raises ValueError.
    """


def parse_options(data: object, kind: type[T], path: str = "") -> T:
    """Check `data`, found at `path` of the config, against `kind`."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        message, place = explain(error)
        raise InvalidConfig(message, f"{path}{place}".lstrip(".") or None) from error


def explain(error: msgspec.MsgspecError) -> tuple[str, str]:
    """Split msgspec's message into its cause and its place, such as `.items[3].id`."""
    match = re.fullmatch(r"(.*) - at (?:`key` in )?`\$(.*)`", str(error), re.DOTALL)
    message, place = match.groups() if match else (str(error), "")
    message = message.replace("Object contains unknown field", "unknown key")
    message = message.replace("Object missing required field", "missing key")
    return (message[:1].lower() + message[1:])[:400], place


def to_data(options: object) -> Any:
    """Dicts, lists and scalars that `parse_options` reads back. Defaults are left out."""
    return msgspec.json.decode(msgspec.json.encode(options))
