"""Holds structured values, such as a schema, as JSON text, which keeps the order of their keys."""

from typing import Any

import msgspec

from batchline.core.data.tensors import Misfit

MAX_DEPTH = 64

_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_encode = msgspec.json.Encoder(decimal_format="number").encode


def to_text(value: object) -> str:
    """Return a value's compact JSON. Raise Misfit if JSON cannot hold it."""
    try:
        return _encode(value).decode()
    except RecursionError:
        raise Misfit(_TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise Misfit(f"JSON cannot hold it: {error}") from None


def from_text(text: str, max_characters: int) -> Any:
    """Return the value in a JSON text. Raise Misfit if it is invalid, too long or too deep."""
    if len(text) > max_characters:
        raise Misfit(f"it has {len(text)} characters as JSON; the limit is {max_characters}")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise Misfit(_TOO_DEEP) from None
    # A model's environment may have a msgspec before 0.21, whose error is no ValueError.
    except (msgspec.DecodeError, ValueError) as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        raise Misfit(f"it is not valid JSON: {cause}") from None
    check_depth(value)
    return value


def check_depth(value: object) -> None:
    """Raise Misfit if decoded JSON is nested too deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    raise Misfit(_TOO_DEEP)
