"""Corrects or refuses the parts of a schema under which llguidance would allow a misfit.

Validating the finished text instead could only fail it, and can take exponential time.
"""

from typing import Any

from batchline.core.errors import InvalidInput
from workers.generation.structured.dialect import Json

# llguidance reads each number as a 64-bit float.
_MAX_EXACT = 2**53
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
# llguidance gives every year a 29 February, and allows the year 0, which Python cannot read.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = rf"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"


def corrected(schema: Any, place: str, lenient: bool) -> Any:
    """Return the schema to enforce. Unless `lenient`, raise InvalidInput if there is none."""
    if isinstance(schema, list):
        return [corrected(each, place, lenient) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if not lenient and (cause := _unenforceable(schema)):
        raise InvalidInput(f"it cannot be enforced: {cause}", place)
    made = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            made[key] = {name: corrected(each, place, lenient) for name, each in value.items()}
        elif key not in _DATA:
            made[key] = corrected(value, place, lenient)
    if schema.get("format") in ("date", "date-time"):
        others = made.get("allOf", [])
        made["allOf"] = [*others, {"pattern": _REAL_DAY}] if isinstance(others, list) else others
    return made | _inner_bounds(schema)


def _unenforceable(schema: Json) -> str:
    exact = _numbers([schema.get("const"), schema.get("enum")])
    lows, highs = _bounds(schema)
    if max([0, *map(abs, exact), *lows, *(-high for high in highs)]) > _MAX_EXACT:
        return "it asks for a number beyond ±2^53, which would be rounded"
    required = schema.get("required")
    named = len(required) if isinstance(required, list) else 0
    if max([0, *_numbers(schema.get("minProperties"))]) > named + 1:
        return "minProperties could be met by repeating a key; list the properties in required"
    return ""


def _inner_bounds(schema: Json) -> Json:
    """Return bounds just inside the exclusive ones of a range narrower than 1.

    There llguidance allows an exclusive bound that is a whole number, such as the 0 of (0, 0.5].
    """
    lows, highs = _bounds(schema)
    if not (lows and highs):
        return {}
    low, high, inner = max(lows), min(highs), {}
    if low < high < low + 1 and abs(low) < _MAX_EXACT:
        step = (high - low) / 10**6
        if schema.get("exclusiveMinimum") == low:
            inner["minimum"] = low + step
        if schema.get("exclusiveMaximum") == high:
            inner["maximum"] = high - step
    return inner


def _bounds(schema: Json) -> tuple[list[float], list[float]]:
    lows = [schema.get("minimum"), schema.get("exclusiveMinimum")]
    highs = [schema.get("maximum"), schema.get("exclusiveMaximum")]
    return _numbers(lows), _numbers(highs)


def _numbers(value: Any) -> list[float]:
    """Return every number in a JSON value."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [number for part in parts for number in _numbers(part)]
    return [value] if type(value) in (int, float) else []
