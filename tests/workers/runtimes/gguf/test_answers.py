"""Which schemas are refused, and how the server's text is read. The pieces are scripted."""

import json

import pytest

from batchline.core.data.generation import Piece
from batchline.core.errors import InvalidInput, InvalidOutput
from workers.generation.generator import Sampling
from workers.runtimes.gguf.answers import Answer

SCORE = {"type": "object", "properties": {"n": {"type": "number", "maximum": 1}}}
LOOP = {"$ref": "#/$defs/loop"}
CIRCLE = {"anyOf": [{"items": LOOP}, LOOP], "$defs": {"loop": {"anyOf": [{"$ref": "#"}]}}}
DOUBLING = {
    "$ref": "#/$defs/0",
    "$defs": {f"{n}": {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    | {"40": {"type": "null"}},
}


def tools(parameters=None, **more):
    function = {"name": "f", "parameters": parameters or {"type": "object"}, **more}
    return [{"type": "function", "function": function}]


def read(text, reason="eos_token", **sampling):
    answer = Answer(Sampling(9, **sampling))
    return [answer.read(piece) for piece in [*map(Piece, text), Piece("", reason)]]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (SCORE, "at #/properties/n: llama.cpp cannot enforce maximum"),
        ({"type": "integer", "multipleOf": 3}, "enforce multipleOf"),
        ({"items": {"type": "null"}, "uniqueItems": True}, "enforce uniqueItems"),
        ({"type": "string", "format": "email"}, "enforce format"),
        ({"type": "string", "pattern": r"^\bx$"}, "enforce pattern"),
        ({"type": "string", "pattern": "^x+$", "minLength": 3}, "enforce minLength"),
        ({"type": "string", "minLength": 3000}, "enforce minLength"),
        ({"anyOf": [{"not": {"type": "null"}}]}, "at #/anyOf/0: llama.cpp cannot enforce not"),
        ({"allOf": [SCORE, SCORE]}, "enforce allOf"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no integer"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "defined as itself"),
        (CIRCLE, "defined as itself"),
        (DOUBLING, "over 4096 choices"),
        ({"$ref": "other.json"}, "cannot be used"),
        ({"type": "text"}, "cannot be used"),
    ],
)
def test_a_schema_that_cannot_be_enforced_says_why(schema, cause):
    with pytest.raises(InvalidInput, match=f"parameters.json_schema: .*{cause}"):
        Answer(Sampling(9, json_schema=schema))


def test_a_tools_schema_must_be_enforceable_only_if_it_is_strict_or_forced():
    assert Answer(Sampling(9, tools=tools(SCORE))).tools[0]["function"]["parameters"][
        "properties"
    ] == {"n": {"type": "number", "maximum": 1}}
    looks_ahead = {"properties": {"mail": {"type": "string", "pattern": r"^(?!\.).+@.+$"}}}
    assert Answer(Sampling(9, tools=tools(looks_ahead))).tools
    for sampling in (
        Sampling(9, tools=tools(SCORE, strict=True)),
        Sampling(9, tools=tools(SCORE), tool_choice="f"),
    ):
        with pytest.raises(InvalidInput, match=r"tools\[0\].*cannot enforce maximum"):
            Answer(sampling)


@pytest.mark.parametrize("choice", [{"tool_choice": "required"}, {"json_schema": {}}])
def test_a_call_that_is_written_as_json_is_streamed_as_a_call(choice):
    arguments = '{"a": {"b": "} }"} }'
    pieces = read(f'{{ "name" : "f",\n"arguments": {arguments}\n}} ', tools=tools(), **choice)
    first, *rest = [part for piece in pieces for part in piece.calls]
    assert (first.name, bool(first.id), {part.name + part.id for part in rest}) == ("f", True, {""})
    assert "".join(part.arguments for part in [first, *rest]) == arguments
    assert ({piece.text for piece in pieces}, pieces[-1].finish_reason) == ({""}, "tool_calls")


def test_an_answer_that_starts_like_a_call_stays_an_answer():
    text = json.dumps({"name": "f", "age": 3})
    pieces = read(text, tools=tools(), json_schema={"type": "object"})
    assert "".join(piece.text for piece in pieces) == text
    assert not any(piece.calls for piece in pieces)


def test_an_answer_that_the_server_let_go_wrong_fails_and_is_not_quoted():
    with pytest.raises(InvalidOutput, match=r"to the schema's format$"):
        read('"2026-02-31"', json_schema={"type": "string", "format": "date"})
    with pytest.raises(InvalidOutput, match="did not make the model call a tool"):
        read("Hello", tools=tools(), tool_choice="required")
    assert read('"2026', "length", json_schema={"type": "string"})[-1].finish_reason == "length"
