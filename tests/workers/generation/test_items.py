"""What an item's conversation, tools, schema and biases become, and the limits on them."""

import json

import pytest

from batchline.core.data.checks import check_rows
from batchline.core.data.generation import CallPart, Piece, generating_signature
from batchline.core.errors import InvalidInput
from workers.generation.generator import read_item

HELLO = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def read(conversation=HELLO, **parameters):
    items = check_rows(generating_signature(True), [{"conversation": conversation}], [parameters])
    if items.errors:
        raise items.errors[0]
    return read_item(items.blocks[0].row(0), items.blocks[0].parameters)


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps])
def test_structured_values_come_as_they_are_or_as_json_text(spell):
    schema = {"type": "object", "properties": {"why": {}, "answer": {}}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    conversation = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]},
        {"role": "user", "content": [image]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [CALL],
            "reasoning": "r",
            "audio": None,
        },
        {"role": "tool", "tool_call_id": "c", "content": "4"},
    ]
    generation = read(
        spell(conversation),
        tools=spell([TOOL]),
        json_schema=spell(schema),
        logit_bias=spell({7: 1}),
    )
    assert generation.prompt == [
        {"role": "system", "content": "a\nb"},
        conversation[1],
        {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "r"},
        conversation[3],
    ]
    assert generation.image_urls == [image["image_url"]["url"]]
    sampling = generation.sampling
    assert (sampling.tools, sampling.logit_bias) == ([TOOL], {7: 1.0})
    assert list(sampling.json_schema["properties"]) == ["why", "answer"]


def test_response_format_gives_the_schema():
    assert read(response_format={"type": "json_object"}).sampling.json_schema == {"type": "object"}
    assert read(response_format={"type": "text"}).sampling.json_schema is None
    assert read(json_schema=nested(64)).sampling.json_schema == nested(64)


@pytest.mark.parametrize(
    ("given", "path", "cause"),
    [
        ({"json_schema": nested(65)}, "parameters.json_schema", "more than 64 deep"),
        ({"json_schema": "[" * 100_000}, "parameters.json_schema", "more than 64 deep"),
        ({"json_schema": {"title": "x" * 2**17}}, "parameters.json_schema", "limit is 131072"),
        ({"json_schema": "{"}, "parameters.json_schema", "not valid JSON"),
        ({"json_schema": []}, "parameters.json_schema", "expected"),
        ({"tools": [TOOL] * 257}, "parameters.tools", "256"),
        ({"tools": [TOOL] * 2}, "parameters.tools[0].function.name", "2 tools are named f"),
        ({"tools": [{"type": "web_search"}]}, "parameters.tools[0].type", "web_search"),
        ({"tools": [TOOL], "tool_choice": "g"}, "parameters.tool_choice", "no tool is named"),
        ({"tool_choice": "required"}, "parameters.tool_choice", "needs tools"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "parameters.logit_bias", "1024"),
        ({"logit_bias": {"-1": 1}}, "parameters.logit_bias", "0"),
        ({"logit_bias": {"1": 101}}, "parameters.logit_bias[...]", "100"),
        ({"conversation": []}, "conversation", "empty"),
        ({"conversation": HELLO * 10_001}, "conversation", "10000"),
        (
            {"conversation": [{"role": "tool", "content": ""}]},
            "conversation[0].tool_call_id",
            "one",
        ),
    ],
)
def test_what_passes_a_limit_or_makes_no_sense_is_refused_by_name(given, path, cause):
    with pytest.raises(InvalidInput, match=cause) as refusal:
        read(**given)
    assert refusal.value.path == path


def test_parts_of_calls_are_joined_in_the_outputs():
    generation = read()
    generation.pieces = [
        Piece("", calls=[CallPart(0, "a", "f", '{"x"')]),
        Piece("", "tool_calls", calls=[CallPart(0, arguments=":1}"), CallPart(1, "b", "g", "{}")]),
    ]
    outputs = generation.outputs()
    assert outputs["tool_calls"].tolist() == [["a", "f", '{"x":1}'], ["b", "g", "{}"]]
    assert "cached_tokens" not in outputs
