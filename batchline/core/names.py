"""Checks the names of models, aliases and pools, and parses references to versions."""

import re
from functools import lru_cache
from typing import NamedTuple

from batchline.core.errors import BadRequest, NotFound

NAME_PATTERN = r"[a-z][a-z0-9_-]{0,62}"
NAME_RULE = "a lower-case letter, then up to 62 lower-case letters, digits, '_' or '-'"
LIVE = "live"
# The reason that the history gives for the move that creates `live`.
FIRST_READY = "The first ready version."
MAX_OTHER_NAME_LENGTH = 200

_PART = "[A-Za-z0-9][A-Za-z0-9._:+-]*"
_OTHER_NAME = re.compile(f"{_PART}(?:/{_PART})*")
# In a base URL of TEI's, these would be taken for a route of the model that the rest names.
_ROUTE = re.compile(r".*(/(?:embed|health|info|rerank|tokenize))")
_REF = re.compile(rf"({NAME_PATTERN})(?:@(?:({NAME_PATTERN})|([0-9]{{1,9}})))?")


class Ref(NamedTuple):
    """A reference to a version: a model, with an alias (`str`) or a version number (`int`)."""

    model: str
    target: str | int


def check_name(name: str, kind: str) -> str:
    """Return the name if it is valid, or raise BadRequest. `kind` says what it is the name of."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise BadRequest(f"{name[:80]!r} is not a valid {kind} name: use {NAME_RULE}")
    return name


def check_other_name(name: str) -> str:
    """Return a model's other name, such as `org/repo`, if it is valid, or raise BadRequest."""
    if len(name) > MAX_OTHER_NAME_LENGTH or not _OTHER_NAME.fullmatch(name):
        raise BadRequest(
            f"{name[:80]!r} is not valid: use up to {MAX_OTHER_NAME_LENGTH} letters, digits and "
            ". _ : + - /, with a letter or a digit first and after each /",
            "other_names",
        )
    if route := _ROUTE.fullmatch(name):
        raise BadRequest(f"a name cannot end in {route[1]}, which is a route", "other_names")
    return name


@lru_cache(maxsize=4096)
def parse_ref(text: str) -> Ref:
    """Parse `name@alias`, `name@3` or `name`, which means `name@live`. Raise NotFound if bad."""
    match = _REF.fullmatch(text)
    if not match:
        raise NotFound(f"no model {text[:80]!r}: expected name, name@alias or name@number")
    model, alias, number = match.groups()
    return Ref(model, int(number) if number else alias or LIVE)
