"""Puts msgspec's messages into plain words, for people who do not know Python's types."""

import re

_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "nothing",
    "datetime": "a date and time",
    "date": "a date",
}
_BOUNDS = {">=": "of at least", ">": "above", "<=": "of at most", "<": "below"}
_PHRASES = {
    r"^Object contains unknown field": "unknown key",
    r"^Object missing required field": "missing key",
    r"^Invalid (?:enum )?value (.*)": r"\1 is not one of the choices",
    r"^Invalid RFC3339 encoded .*": "expected a date and time such as 2030-01-31T12:00:00Z",
    r"^(?:Integer value|Number) out of range": "the number is too large",
    r"^Expected `str` matching regex .*": "it has a character or a length that is not allowed",
    r"^Expected `\w+` of (?:length >=|at least length) 1\b.*": "it must not be empty",
    r"^Expected `str` of length >= (\d+)": r"expected at least \1 characters",
    r"^Expected `str` of length <= (\d+)": r"expected at most \1 characters",
    r"^Expected `\w+` of (?:length >=|at least length) (\d+)": r"expected at least \1 entries",
    r"^Expected `\w+` of (?:length <=|at most length) (\d+)": r"expected at most \1 entries",
    r"^Expected `array` of length (\d+(?: to \d+)?)": r"expected a list of \1 entries",
    r"^Expected `(\w+)` with a timezone component": r"Expected `\1` with a time zone",
    r"^JSON is malformed: ": "",
}


def plain_words(message: str) -> str:
    """Reword one of msgspec's messages, which must be without its place."""
    for pattern, words in _PHRASES.items():
        message = re.sub(pattern, words, message)
    if message.startswith("Expected `"):
        if re.match(r"Expected `[^`]*\bint\b", message):
            message = message.replace("got `float`", "got a number with a decimal point")
        message = re.sub(r"` ([<>]=?) (\S+)", _bound, message)
        message = re.sub(r"`([\w |]+)`", _types, message)
    return message[:1].lower() + message[1:]


def _bound(match: re.Match[str]) -> str:
    return f"` {_BOUNDS[match[1]]} {match[2].removesuffix('.0')}"


def _types(match: re.Match[str]) -> str:
    names = match[1].split(" | ")
    # Leaving a value out is seldom the remedy, and every whole number is a number.
    implied = {"null", "int"} if "float" in names else {"null"}
    *first, last = [_TYPES.get(name, name) for name in names if name not in implied] or ["nothing"]
    return f"{', '.join(first)} or {last}" if first else last
