"""Writes the grammar of a reply, in llguidance's Lark syntax, from an item's schema and tools."""

import json
import re
from typing import NamedTuple

from batchline.core.errors import InvalidInput
from workers.generation.generator import MAX_SCHEMA_CHARACTERS, TOOL_MODES, Sampling
from workers.generation.structured.conversation import functions
from workers.generation.structured.corrections import corrected
from workers.generation.structured.dialect import MARKER, SPACE, ChatDialect, Json

# llguidance compares each of an object's patternProperties with every other.
MAX_PATTERN_PROPERTIES = 64
MAX_CALLS = 16

# Line breaks and indentation would take a third of a reply's tokens, or more.
_WHITESPACE = " "
_SIMPLE_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Grammar(NamedTuple):
    """A grammar's text. Its first lines hold a schema each, and `places` says whose they are."""

    text: str
    places: list[str]


class GrammarWriter:
    """Writes one grammar. `thinking` says that the prompt has opened the reply's reasoning."""

    def __init__(self, sampling: Sampling, dialect: ChatDialect, thinking: bool) -> None:
        self._sampling = sampling
        self._dialect = dialect
        self._thinking = thinking
        self._rules: list[str] = []

    def answer(self) -> Grammar:
        """Return the grammar of a reply without calls."""
        if (schema := self._sampling.json_schema) is None:
            return self._grammar("TEXT", {})
        place = "parameters.json_schema"
        return self._grammar("GAP? schema0", {place: _schema(schema, place, lenient=False)})

    def calls(self, in_text: bool, only_strict: bool) -> Grammar:
        """Return the grammar of a reply with calls. With `in_text`, of text and maybe calls.

        A tool that is not strict gets as much of its schema as can be enforced or, with
        `only_strict`, any object.
        """
        sampling, calls = self._sampling, self._dialect.calls
        named = sampling.tool_choice not in TOOL_MODES
        schemas: dict[str, str] = {}
        heads: list[str] = []
        for at, function in enumerate(functions(sampling)):
            if named and function["name"] != sampling.tool_choice:
                continue
            strict = sampling.tools[at]["function"].get("strict")
            schema = _arguments(function["parameters"] if strict or not only_strict else {})
            head = self._terms(calls.head + calls.before_arguments, function["name"])
            heads.append(f"{head} schema{len(heads)}")
            place = f"parameters.tools[{at}].function.parameters"
            schemas[place] = _schema(schema, place, lenient=not strict)
        if sum(map(len, schemas.values())) > MAX_SCHEMA_CHARACTERS:
            problem = (
                f"the strict ones' schemas have over {MAX_SCHEMA_CHARACTERS} characters in all"
            )
            raise InvalidInput(problem, "parameters.tools")
        rest = f"{self._terms(calls.first)} call"
        if calls.between is not None and sampling.parallel_tool_calls and not named:
            between = self._terms(calls.after_arguments + calls.between)
            rest += f" ({between} call){{0,{MAX_CALLS - 1}}}"
        rest += f" {self._terms(calls.after_arguments + calls.last)} GAP?"
        self._rules.append(f"call: {' | '.join(heads)}")
        if in_text:
            return self._grammar(f"TEXT | {self._until('TEXT', calls.opener)} {rest}", schemas)
        opener = self._marker(calls.opener) + "?" * calls.bare
        return self._grammar(f"GAP? {opener} {rest}", schemas)

    def _grammar(self, body: str, schemas: dict[str, str]) -> Grammar:
        start = f"({body})"
        if self._dialect.thought:
            opener, closer = self._dialect.thought
            thought = self._until("TEXT", closer)
            if self._thinking:
                start = f"{thought} {start}"
            else:
                start = f"({self._until('GAP?', opener)} {thought})? {start}"
        for place, schema in schemas.items():
            if _pattern_properties(schema) > MAX_PATTERN_PROPERTIES:
                raise InvalidInput(f"it has over {MAX_PATTERN_PROPERTIES} patternProperties", place)
        lines = [f"schema{at}: %json {schema}" for at, schema in enumerate(schemas.values())]
        lines += [f"start: {start}", "TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,4}/", *self._rules]
        return Grammar("\n".join(lines), list(schemas))

    def _terms(self, form: str, name: str = "") -> str:
        """Translate a field of `CallFormat`."""
        terms = []
        for at, part in enumerate(MARKER.split(form)):
            if at % 2:
                terms.append(self._marker(part))
            elif part:
                terms.append(f"/{part.replace(' ', SPACE).replace('NAME', re.escape(name))}/")
        return " ".join(terms)

    def _marker(self, marker: str) -> str:
        forms = [json.dumps(marker)] if self._dialect.spelled(marker) else []
        if marker in self._dialect.tokens:
            forms.append(f"<[{self._dialect.tokens[marker]}]>")
        return f"({' | '.join(forms)})"

    def _until(self, text: str, marker: str) -> str:
        """Return the terms for `text`, up to and with the first marker."""
        forms = []
        if self._dialect.spelled(marker):
            forms.append(f"until{len(self._rules)}")
            self._rules.append(f"{forms[0]}[lazy]: {text} {json.dumps(marker)}")
        if marker in self._dialect.tokens:
            forms.append(f"{text} <[{self._dialect.tokens[marker]}]>")
        return f"({' | '.join(forms)})"


def _arguments(parameters: Json) -> Json:
    """Return the schema of a call's arguments, which lets the model invent no argument."""
    properties, required = parameters.get("properties"), parameters.get("required", [])
    closed = (
        parameters.keys() <= _SIMPLE_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
    return parameters | {"type": "object"} | ({"additionalProperties": False} if closed else {})


def _schema(schema: Json, place: str, lenient: bool) -> str:
    schema = corrected(schema, place, lenient)
    # This replaces a caller's own options, which could lift the bound on whitespace.
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": lenient}}
    return json.dumps(schema | options, ensure_ascii=False, separators=(",", ":"))


def _pattern_properties(schema: str) -> int:
    objects: list[Json] = []

    def keep(found: Json) -> Json:
        objects.append(found)
        return found

    json.loads(schema, object_hook=keep)
    return sum(len(p) for each in objects if isinstance(p := each.get("patternProperties"), dict))
