"""Defines what people record about a version: its description, tags, metrics and params.

The client and the server convert and check them with the same functions.
"""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from batchline.core.config.options import Options
from batchline.core.errors import BadRequest, encodable
from batchline.core.samples.sample import TrainingSample

MAX_DESCRIPTION = 20_000
MAX_TAGS = 50
MAX_TAG_VALUE = 500
# Of metrics, and of params.
MAX_ENTRIES = 5000
MAX_NAME = 250
MAX_PARAMS_BYTES = 2**20
MAX_CHOSEN_NUMBER = 1_000_000

# The tags that a model or a version must have: a dict, or NAME or NAME=VALUE for each.
TagFilter = Mapping[str, Any] | Sequence[str]

_TAG_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}")
_MAX_DEPTH = 8
_MAX_OBJECT_TEXT = 500


class VersionMetadata(Options, frozen=True):
    """Changes to a version's description, tags, metrics and params. What it leaves out stays.

    None removes a tag or a metric. None is a value of a param, so `remove_params` removes those.
    """

    description: str | None = None
    tags: dict[str, str | None] = {}
    metrics: dict[str, int | float | None] = {}
    params: dict[str, Any] = {}
    remove_params: tuple[str, ...] = ()


class Registration(VersionMetadata, frozen=True):
    """The metadata of a version that is being registered, and whether it must be a new one."""

    # Return the version that was registered with the same files and config, if there is one.
    if_changed: bool = False
    # Return the version that was registered with this key, whatever its files.
    idempotency_key: Annotated[str, Meta(max_length=200)] = ""
    # The number to give the version, unless a version has had it.
    number: Annotated[int, Meta(ge=1, le=MAX_CHOSEN_NUMBER)] | None = None
    # Refuse the files unless they have this digest, as `sha256:…`.
    digest: Annotated[str, Meta(max_length=100)] = ""
    # The team of the model, if it is new. By default, that of whoever registers it.
    team: Annotated[str, Meta(max_length=150)] = ""
    # What is kept of the example.
    sample: TrainingSample | None = None
    # The config's settings that the user did not choose. The next version does not start from them.
    inferred: Annotated[tuple[str, ...], Meta(max_length=1000)] = ()


def plain_metadata(
    description: str | None = None,
    tags: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the fields of a `VersionMetadata` as checked, plain data, or raise BadRequest."""
    if description is not None:
        check_description(description)
        description = encodable(description)
    return {
        "description": description,
        "tags": plain_tags(tags),
        "metrics": {
            name: None if value is None else _metric(value, f"metrics.{name}")
            for name, value in _entries(metrics, "metrics").items()
        },
        "params": _params(params),
    }


def plain_tags(tags: Mapping[str, Any] | None) -> dict[str, str | None]:
    """Return checked tags, with each value but None as text."""
    plain = {name: None if v is None else str(v) for name, v in _entries(tags, "tags").items()}
    for name, value in plain.items():
        if not _TAG_NAME.fullmatch(name):
            rule = "use up to 63 letters, digits, '_', '.', '/' or '-'"
            raise BadRequest(f"{name[:80]!r} is not a valid tag name: {rule}", "tags")
        if value and (len(value) > MAX_TAG_VALUE or not value.isprintable()):
            problem = f"expected one line of up to {MAX_TAG_VALUE} characters"
            raise BadRequest(problem, f"tags.{name}")
    check_count([name for name, value in plain.items() if value is not None], "tags")
    return plain


def tag_conditions(tags: TagFilter) -> Sequence[str]:
    """Return a filter as NAME or NAME=VALUE for each tag."""
    if isinstance(tags, Mapping):
        return [f"{name}={value}" for name, value in tags.items()]
    return [tags] if isinstance(tags, str) else tags


def check_description(text: str) -> None:
    if len(text) > MAX_DESCRIPTION:
        raise BadRequest(f"longer than {MAX_DESCRIPTION} characters", "description")


def check_count(names: Collection[str], kind: str) -> None:
    """Raise BadRequest if these are too many "tags", "metrics" or "params"."""
    if len(names) > (most := MAX_TAGS if kind == "tags" else MAX_ENTRIES):
        raise BadRequest(f"at most {most} {kind}", kind)


def check_params_size(params: Mapping[str, Any]) -> None:
    if len(json.dumps(params)) > MAX_PARAMS_BYTES:
        raise BadRequest(f"larger than {MAX_PARAMS_BYTES} bytes as JSON", "params")


def parse_metric(text: str) -> tuple[str, int | float]:
    """Parse a typed `name=number`."""
    name, equals, written = (part.strip() for part in text.rpartition("="))
    if not equals:
        raise BadRequest(f"expected a line such as auc=0.91, got {text[:80]!r}", "metrics")
    try:
        number = int(written) if re.fullmatch(r"-?\d{1,18}", written) else float(written)
    except ValueError:
        problem = f"expected a number such as 0.91 for {name[:80]}, got {written[:80]!r}"
        raise BadRequest(problem, "metrics") from None
    return name, number


def parse_param(text: str) -> tuple[str, Any]:
    """Parse a typed `name=value`. The value is JSON if it can be read as that, or else text."""
    name, equals, written = (part.strip() for part in text.partition("="))
    if not equals:
        raise BadRequest(f"expected a line such as depth=6, got {text[:80]!r}", "params")
    return name, _read_value(written)


def write_value(value: Any) -> str:
    """Write a metric or a param in the form that `parse_metric` or `parse_param` reads back."""
    bare = isinstance(value, str) and value.isprintable() and _read_value(value.strip()) == value
    return value if bare else json.dumps(value, ensure_ascii=not str(value).isprintable())


def _read_value(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _entries(given: Mapping[str, Any] | None, kind: str) -> dict[str, Any]:
    """Return a mapping, or anything else with `items` such as a pandas Series, as a dict."""
    if given is None:
        return {}
    if not hasattr(given, "items"):
        raise BadRequest(f"expected a dict of names and values, got {type(given).__name__}", kind)
    entries = {str(name): value for name, value in given.items()}
    if kind != "tags":
        check_count(entries, kind)
        for name in entries:
            if not (0 < len(name) <= MAX_NAME and name.isprintable() and name == name.strip()):
                rule = f"use one line of up to {MAX_NAME} characters, with no space at either end"
                raise BadRequest(f"{name[:80]!r} is not a valid name: {rule}", kind)
    return entries


def _metric(value: Any, place: str) -> int | float:
    """Return a Python, numpy or torch number as a plain one, which must be finite."""
    try:
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, str | bytes | bool):
            raise TypeError
        finite = math.isfinite(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise BadRequest(f"expected one number, got {value!r:.80}", place) from None
    if not finite:
        raise BadRequest(f"expected a finite number, got {number}; leave it out", place)
    return number if isinstance(number, int) else float(number)


def _params(given: Mapping[str, Any] | None) -> dict[str, Any]:
    params = {name: _value(value, 0) for name, value in _entries(given, "params").items()}
    if odd := next((name for name in params if "=" in name), None):
        raise BadRequest(f"{odd[:80]!r} is not a valid name: it has '='", "params")
    check_params_size(params)
    return params


def _value(value: Any, depth: int) -> Any:
    """Return a param as JSON's types. What JSON lacks, such as NaN or an estimator, is text."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, str):
        return encodable(value.replace("\0", "\ufffd"))
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {_value(str(key), 0): _value(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and depth < _MAX_DEPTH:
        ordered = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        return [_value(inner, depth + 1) for inner in ordered]
    # An address in memory would make two equal params differ.
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", getattr(value, "__name__", None) or str(value))
    text = " ".join(text.split())
    return _value(text if len(text) <= _MAX_OBJECT_TEXT else f"{text[:_MAX_OBJECT_TEXT]}…", 0)
