"""Holds an answer to its schema and its tool choice, and checks that the server did so.

llama.cpp ignores the name of a tool to call, lets any text precede a required call, and calls no
tool under a schema. So in those cases it is given one schema, in which a call is an object with a
name and arguments, and the text that it writes is turned back into a call here.
"""

import re
import secrets
from typing import Any, NoReturn

import jsonschema_rs
import msgspec
from msgspec.structs import replace

from batchline.core.data.generation import CallPart, Piece
from batchline.core.errors import InvalidInput, InvalidOutput
from workers.generation.generator import Sampling
from workers.runtimes.gguf.schemas import Schema, Schemas

# For a model that may call a tool or answer under a schema, and so cannot call in its own form.
CALL_OR_ANSWER = (
    'Reply in JSON. To call a function, reply {"name": NAME, "arguments": OBJECT}. '
    "Otherwise reply with your final answer."
)

_CALL_START = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"arguments"\s*:\s*(?=\S)')
_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Answer:
    """What one item may answer. Creating it raises InvalidInput if that cannot be enforced.

    Send the server `tools` and `schema`, and pass each piece that comes back through `read`.
    """

    def __init__(self, sampling: Sampling) -> None:
        choice, schemas = sampling.tool_choice, Schemas()
        self.forced = bool(sampling.tools) and choice not in ("auto", "none")
        self.tools: list[dict[str, Any]] = []
        # Under "" for the text, and under its name for each function whose arguments must fit.
        self._validators: dict[str, Any] = {}
        self._callable: list[str] = []
        options = []
        for at, tool in enumerate(sampling.tools if choice != "none" else ()):
            function, place = tool["function"], f"parameters.tools[{at}].function.parameters"
            name, given = function["name"], function.get("parameters") or _NO_ARGUMENTS
            given, lenient = {"type": "object"} | given, Schemas(lenient=True)
            chosen = choice in ("auto", "required", name)
            binding = chosen and bool(self.forced or function.get("strict"))
            validator = _validator(given, place, binding)
            shown = lenient.whole(lenient.rewrite(given, place))
            self.tools.append(tool | {"function": function | {"parameters": shown}})
            if not chosen:
                continue
            if binding:
                self._validators[name] = validator
            schemas.lenient = not binding
            arguments = schemas.rewrite(given, place)
            if self.forced or sampling.json_schema is not None:
                self._callable.append(name)
                options.append(_call_schema(name, arguments))
        if sampling.json_schema is not None and not self.forced:
            self._validators[""] = _validator(sampling.json_schema, "parameters.json_schema")
            schemas.lenient = False
            options.append(schemas.rewrite(sampling.json_schema, "parameters.json_schema"))
        self.schema = schemas.whole({"anyOf": options}) if options else None
        self._withheld = ""
        self._undecided = bool(self._callable)
        self._calling = False
        self._text: list[str] = []
        self._calls: dict[int, list[str]] = {}

    def read(self, piece: Piece) -> Piece:
        """Return a piece as the caller gets it. Raise InvalidOutput if a whole answer is wrong."""
        if self._undecided or self._calling:
            piece = self._as_call(piece)
        if self._validators:
            self._text.append(piece.text)
            for part in piece.calls:
                self._calls.setdefault(part.index, [part.name]).append(part.arguments)
            if piece.finish_reason not in (None, "length"):
                self._check()
        return piece

    def _as_call(self, piece: Piece) -> Piece:
        text, name = self._withheld + piece.text, ""
        if self._undecided:
            if (start := _CALL_START.match(text)) and start[1] in self._callable:
                self._undecided, self._calling = False, True
                text, name = text[start.end() :], start[1]
            elif self._may_start_call(text) and not piece.finish_reason:
                self._withheld = text
                return replace(piece, text="")
            else:
                self._undecided = False
                return replace(piece, text="" if self.forced else text)
        # The last brace closes the call, and not its arguments.
        arguments, reason = re.sub(r"\s*(\}\s*)?$", "", text, count=1), piece.finish_reason
        self._withheld = text[len(arguments) :]
        part = CallPart(0, f"call_{secrets.token_hex(12)}" if name else "", name, arguments)
        reason = reason if reason in (None, "length") else "tool_calls"
        calls = [part] if name or arguments else []
        return replace(piece, text="", calls=calls, finish_reason=reason)

    def _may_start_call(self, text: str) -> bool:
        start = "".join(text.split())
        return any(f'{{"name":"{n}","arguments":'.startswith(start) for n in self._callable)

    def _check(self) -> None:
        if self.forced and not self._calls:
            raise InvalidOutput("llama.cpp did not make the model call a tool")
        for name, *parts in self._calls.values() or [["", *self._text]]:
            if validator := self._validators.get(name):
                what = "a call's arguments" if name else "the answer"
                try:
                    error = next(validator.iter_errors(msgspec.json.decode("".join(parts))), None)
                except (msgspec.DecodeError, RecursionError):
                    raise InvalidOutput(f"llama.cpp did not keep {what} to JSON") from None
                if error:
                    # This is logged, so it quotes no value.
                    rule = str(error.schema_path[-1])[:40] if error.schema_path else "schema"
                    raise InvalidOutput(f"llama.cpp could not keep {what} to the schema's {rule}")


def _call_schema(name: str, arguments: Schema) -> Schema:
    properties = {"name": {"const": name}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": [*properties]}


def _validator(schema: Schema, place: str, used: bool = True) -> Any:
    """Check a schema, and return a validator that fetches nothing.

    One that will be `used` takes only patterns that match in linear time.
    """
    patterns = jsonschema_rs.RegexOptions() if used else jsonschema_rs.FancyRegexOptions()
    try:
        return jsonschema_rs.validator_for(
            schema,
            validate_formats=True,
            retriever=_refuse_address,
            pattern_options=patterns,
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInput(f"the schema cannot be used: {cause:.500}", place) from None


def _refuse_address(address: str) -> NoReturn:
    raise ValueError("a $ref must be a path within the schema")
