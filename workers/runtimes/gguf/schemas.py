"""Rewrites a JSON schema into the part of the language that llama.cpp enforces.

llama.cpp ignores the keywords that it lacks, and ignores the whole schema if the grammar that it
derives is faulty. So it is given only forms that are known to hold.
"""

import math
import re
from collections.abc import Iterable
from typing import Any, NoReturn
from urllib.parse import unquote

from batchline.core.errors import InvalidInput

Schema = dict[str, Any]

# The keywords that restrict each type of value. Those under "" restrict any.
_RULES = {
    "": "$ref $dynamicRef $recursiveRef allOf anyOf oneOf not if const enum",
    "object": "properties required additionalProperties minProperties maxProperties dependencies "
    "patternProperties propertyNames dependentRequired dependentSchemas unevaluatedProperties",
    "array": "items prefixItems minItems maxItems uniqueItems contains unevaluatedItems",
    "string": "pattern format minLength maxLength",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
_KIND_OF = {keyword: kind for kind, keywords in _RULES.items() for keyword in keywords.split()}
_FORMATS = ("date", "time", "date-time", "uuid")
# A grammar fails at 2,000 repetitions of a rule. A greater maximum is checked only afterwards.
_MAX_REPEATS = 1000
_MAX_INTEGER = 2**53
# References can double a value's choices at each step, and the grammar and the validator try all.
_MAX_CHOICES = 4096

_PATTERN_PART = re.compile(
    r"\[(?P<negated>\^?)(?P<members>(?:\\.|[^\]\\])+)\]|\\.|\{(?P<counts>\d+(,\d*)?)\}|\(\?:?|.",
    re.DOTALL,
)
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Z_a-z", r"\s": " "}
# A pattern is applied to the JSON text, in which these would need escapes.
_ESCAPED = r"\x00-\x1F\x22\x5C"


class Schemas:
    """Rewrites schemas that go into one grammar, and collects their `definitions`.

    A rewritten schema may allow less than its original. What cannot be enforced raises
    InvalidInput or, if `lenient`, is left for the model to heed.
    """

    def __init__(self, lenient: bool = False) -> None:
        self.definitions: Schema = {}
        self.lenient = lenient

    def rewrite(self, schema: Schema, place: str) -> Schema:
        """Return the form to send, given a valid schema. `place` names it in errors."""
        self._root, self._place = schema, place
        self._names: dict[str, str] = {}
        try:
            made = self._any(schema, "#")
            self._counts: dict[str, int] = {}
            for target, name in self._names.items():
                if self._choices({"$ref": name}) > _MAX_CHOICES:
                    self._fail(f"its references give over {_MAX_CHOICES} choices", target)
            return made
        except RecursionError:
            raise InvalidInput("its references are nested too deeply", place) from None

    def whole(self, schema: Schema) -> Schema:
        """Return a schema that is made of rewritten ones, with the definitions that they need."""
        return schema | {"$defs": self.definitions} if self.definitions else schema

    def _choices(self, made: Schema) -> int:
        """Count the forms that a rewritten schema offers for one value, through its references."""
        if "$ref" not in made:
            return sum(map(self._choices, made.get("anyOf", ()))) or 1
        if (name := made["$ref"].rpartition("/")[2]) not in self._counts:
            self._counts[name] = 0
            self._counts[name] = self._choices(self.definitions[name])
        if not self._counts[name]:
            target = next(target for target, own in self._names.items() if own == name)
            self._fail("it is defined as itself", target)
        return self._counts[name]

    def _any(self, given: Schema | bool, at: str) -> Schema:
        if given is False:
            self._refuse(["false"], at)
        node = given if isinstance(given, dict) else {}
        # Each step takes out the keywords that it enforces.
        left = {key: value for key, value in node.items() if key in _KIND_OF}
        if left.get("uniqueItems") is False:
            del left["uniqueItems"]
        named = node.get("type") or [k for k in dict.fromkeys(map(_KIND_OF.get, left)) if k]
        types = [named] if isinstance(named, str) else named
        if "$ref" in left:
            made = self._reference(left.pop("$ref"), at)
        elif len(left.get("allOf", ())) == 1:
            made = self._any(left.pop("allOf")[0], f"{at}/allOf/0")
        elif key := next((key for key in ("anyOf", "oneOf") if key in left), None):
            options = enumerate(left.pop(key))
            made = {"anyOf": [self._any(each, f"{at}/{key}/{i}") for i, each in options]}
        elif fixed := next((key for key in ("const", "enum") if key in left), None):
            made = {fixed: left.pop(fixed)} | ({"type": named} if "type" in node else {})
        else:
            typed = [{"type": kind, **self._typed(kind, left, at)} for kind in types]
            # llama.cpp takes an empty schema to mean an object.
            made = {"anyOf": typed} if typed[1:] else typed[0] if typed else {"title": "Any"}
        kinds = {"", *("number" if kind == "integer" else kind for kind in types)}
        self._refuse([key for key in left if _KIND_OF[key] in kinds], at)
        hints = ("description", "default", *_RULES["number"].split(), "format", "uniqueItems")
        shown = {k: node[k] for k in hints if k in left or (k in node and k not in _KIND_OF)}
        return made | shown if self.lenient else made

    def _typed(self, kind: str, left: Schema, at: str) -> Schema:
        steps = {"object": self._object, "array": self._array, "string": self._string}
        if kind == "integer":
            return self._integer(left, at)
        return steps[kind](left, at) if kind in steps else {}

    def _reference(self, target: str, at: str) -> Schema:
        if target not in self._names:
            node: Any = self._root
            first, *steps = unquote(target).split("/")
            try:
                for step in steps:
                    key = step.replace("~1", "/").replace("~0", "~")
                    node = node[int(key) if isinstance(node, list) else key]
            except (LookupError, TypeError, ValueError):
                first = ""
            if first != "#":
                self._fail(f"$ref {target!r:.200} is not a path within the schema", at)
            name = re.sub(r"[^A-Za-z]", "", target.rpartition("/")[2]) + str(len(self.definitions))
            self._names[target], self.definitions[name] = name, {}
            self.definitions[name] = self._any(node, target)
        return {"$ref": f"#/$defs/{self._names[target]}"}

    def _object(self, left: Schema, at: str) -> Schema:
        closed = "properties" in left
        others, required = left.pop("additionalProperties", not closed), left.pop("required", [])
        own = left.pop("properties", {})
        own = own | {name: others or {} for name in required if name not in own}
        properties = {
            name: self._any(each, f"{at}/properties/{name}")
            for name, each in own.items()
            if each is not False or name in required
        }
        if isinstance(others, dict):
            others = self._any(others, f"{at}/additionalProperties")
        made = {"properties": properties, "required": required, "additionalProperties": others}
        return made if properties or others is not True else {}

    def _array(self, left: Schema, at: str) -> Schema:
        items = left.pop("items", {})
        places = items if isinstance(items, list) else left.pop("prefixItems", None)
        if places is None:
            return {"items": self._any(items, f"{at}/items"), **_repeats(left, "Items")}
        if left.get("minItems", 0) <= len(places) <= left.get("maxItems", len(places)):
            _repeats(left, "Items")
        return {
            "prefixItems": [self._any(p, f"{at}/prefixItems/{i}") for i, p in enumerate(places)]
        }

    def _string(self, left: Schema, at: str) -> Schema:
        if "pattern" in left:
            if pattern := _plain_pattern(left["pattern"]):
                del left["pattern"]
            return {"pattern": pattern} if pattern else {}
        if left.get("format") in _FORMATS:
            return {"format": left.pop("format")}
        return _repeats(left, "Length")

    def _integer(self, left: Schema, at: str) -> Schema:
        least, most = [-_MAX_INTEGER], [_MAX_INTEGER]
        for key, bounds, whole in (
            ("minimum", least, math.ceil),
            ("maximum", most, math.floor),
            ("exclusiveMinimum", least, lambda bound: math.floor(bound) + 1),
            ("exclusiveMaximum", most, lambda bound: math.ceil(bound) - 1),
        ):
            if key in left:
                bounds.append(whole(left.pop(key)))
        if max(least) > min(most):
            self._fail("no integer lies within its bounds", at)
        made = {"minimum": max(least), "maximum": min(most)}
        return {key: bound for key, bound in made.items() if abs(bound) < _MAX_INTEGER}

    def _refuse(self, keywords: Iterable[str], at: str) -> None:
        if (listed := ", ".join(keywords)) and not self.lenient:
            self._fail(f"llama.cpp cannot enforce {listed}", at)

    def _fail(self, problem: str, at: str) -> NoReturn:
        raise InvalidInput(f"at {at:.300}: {problem}", self._place)


def _repeats(left: Schema, what: str) -> Schema:
    """Take out the least and greatest number of `what`, where a grammar can hold them."""
    least, most = f"min{what}", f"max{what}"
    made = {k: int(left.pop(k)) for k in (least, most) if left.get(k, math.inf) <= _MAX_REPEATS}
    left.pop(most, None)
    return made


def _plain_pattern(pattern: str) -> str | None:
    """Spell a pattern with only groups, classes and repeats. Return None if it needs more."""
    parts = []
    for part in _PATTERN_PART.finditer(re.sub(r"^\^|(?<!\\)\$$", "", pattern)):
        text = part[0]
        if part["members"] or text in _CLASSES or text == "." or re.fullmatch(r"\\\W", text):
            members = "" if text == "." else _members(part["members"] or text)
            if members is None:
                return None
            text = f"[^{_ESCAPED}{members}]" if part["negated"] or text == "." else f"[{members}]"
        elif part["counts"]:
            if max(int(count or 0) for count in part["counts"].split(",")) > _MAX_REPEATS:
                return None
        elif text == "(?:":
            text = "("
        elif text == "(?" or text[0] in '\\^$"[]{}' or not text.isprintable():
            return None
        parts.append(text)
    return f"^{''.join(parts)}$"


def _members(text: str) -> str | None:
    members = []
    for part in re.findall(r"\\.|.", text, re.DOTALL):
        if part in _CLASSES:
            members.append(_CLASSES[part])
        elif part[1:].isalnum() or (part[1:] and not part.isascii()):
            return None
        else:
            members.append(f"\\x{ord(part[-1]):02X}" if part[1:] or part == "[" else part)
    return "".join(members)
