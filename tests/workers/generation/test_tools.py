"""Tools, schemas and reasoning on the wire: OpenAI's chat and responses, and the native API."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from batchline import Client
from tests.support.generation import openai_client, read_events

HELLO = [{"role": "user", "content": "hi"}]
ECHO = [{"role": "user", "content": "echo"}]
DEEP = json.loads('{"a":' * 65 + "1" + "}" * 65)
PARIS = '{"city": "Paris"}'


class Weather(pydantic.BaseModel):
    city: str


class Trip(pydantic.BaseModel):
    to: str
    days: int


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Trip)]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


@pytest.fixture
def client(stack, actor):
    with openai_client(stack) as client:
        yield client


def test_chat_calls_tools_and_reads_their_results(client):
    asked = {"model": "actor", "messages": HELLO, "tools": TOOLS}
    whole = client.chat.completions.parse(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        message, usage = reply.choices[0].message, reply.usage
        assert [(call.id, call.function.parsed_arguments) for call in message.tool_calls] == [
            ("call_0", Weather(city="Paris")),
            ("call_1", Trip(to="Paris", days=3)),
        ]
        assert (reply.choices[0].finish_reason, message.reasoning) == (
            "tool_calls",
            "Let me think.",
        )
        assert usage.prompt_tokens_details.cached_tokens == 4
        assert usage.completion_tokens_details.reasoning_tokens == 3
        results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": str(n)} for n in (0, 1)]
        answer = client.chat.completions.create(**asked | {"messages": [*HELLO, message, *results]})
        assert answer.choices[0].message.content == "Heard 0 and 1."
    assert whole.choices[0].message.content is None


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("options", "called"),
    [
        ({"tool_choice": "none"}, []),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ["Weather"]),
        ({"tool_choice": named("Trip")}, ["Trip"]),
        ({"tool_choice": named("none"), "tools": [*TOOLS, named("none")]}, ["none"]),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [named("Trip")]},
                }
            },
            ["Trip"],
        ),
    ],
)
def test_tool_choice_in_each_form(client, options, called):
    reply = client.chat.completions.create(
        model="actor", messages=HELLO, **{"tools": TOOLS} | options
    )
    assert [call.function.name for call in reply.choices[0].message.tool_calls or ()] == called


def test_schema_gives_a_parsed_answer_on_both_routes(client):
    trip = Trip(to="Paris", days=3)
    chat = client.chat.completions.parse(model="actor", messages=HELLO, response_format=Trip)
    assert chat.choices[0].message.parsed == trip
    assert client.responses.parse(model="actor", input="hi", text_format=Trip).output_parsed == trip
    with client.responses.stream(model="actor", input="hi", text_format=Trip) as stream:
        assert stream.get_final_response().output_parsed == trip


def test_response_calls_tools_and_takes_its_own_output_back(client):
    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "Weather"}],
    }
    first = client.responses.create(
        model="actor", input=HELLO, tools=FLAT_TOOLS, tool_choice=choice
    )
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    assert (first.status, first.usage.input_tokens_details.cached_tokens) == ("completed", 4)
    result = {"type": "function_call_output", "call_id": "call_0", "output": "echo"}
    second = client.responses.create(
        model="actor",
        instructions="Be brief.",
        input=[*HELLO, *first.output, result],
        tools=[tool | {"output_schema": {"type": "object"}} for tool in FLAT_TOOLS],
        tool_choice={"type": "function", "name": "Trip"},
        reasoning={"effort": "low", "summary": "auto"},
        max_output_tokens=9,
        store=True,
    )
    sent = json.loads(second.output_text)
    call = {"id": "call_0", "type": "function", "function": {"name": "Weather", "arguments": PARIS}}
    assert sent["prompt"] == [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [call],
            "reasoning_content": "Let me think.",
        },
        {"role": "tool", "content": "echo", "tool_call_id": "call_0"},
    ]
    asked = {"tools": TOOLS, "tool_choice": "Trip", "reasoning_effort": "low", "max_new_tokens": 9}
    assert sent["sampling"].items() >= asked.items()


def test_response_repeats_a_schema_as_it_was_sent(client):
    schema = {"type": "object", "properties": {"id": {"type": "integer", "maximum": 2**128 - 1}}}
    tool = {"type": "function", "name": "find", "parameters": schema}
    reply = client.responses.create(model="actor", input="hi", tools=[tool])
    assert reply.tools[0].parameters == schema


def response_events(stack, **body):
    body |= {"model": "actor", "stream": True}
    with stack.http.stream("POST", "/v1/responses", json=body) as reply:
        events = list(read_events(reply))
    assert all(event["event"] == event["data"]["type"] for event in events)
    assert [event["data"]["sequence_number"] for event in events] == list(range(len(events)))
    # The client's own types are the judge of every field.
    return pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(
        [e["data"] for e in events]
    )


def test_response_events_come_in_order_and_add_up_to_the_whole(stack, actor):
    def item(text, *, parts):
        inner = [*[f"{text}.delta"] * 3, f"{text}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if parts else inner
        return ["output_item.added", *inner, "output_item.done"]

    thinking, calling = (
        item("reasoning_text", parts=True),
        item("function_call_arguments", parts=False),
    )
    for tools, middle in [(FLAT_TOOLS, calling * 2), ([], item("output_text", parts=True))]:
        events = response_events(stack, input="hi", tools=tools)
        kinds = [event.type.removeprefix("response.") for event in events]
        assert kinds == ["created", "in_progress", *thinking, *middle, "completed"]
        body = {"model": "actor", "input": "hi", "tools": tools}
        whole = Response.model_validate(stack.http.post("/v1/responses", json=body).json())
        streamed, ids = events[-1].response, {"id": True, "created_at": True}
        ids["output"] = {"__all__": {"id"}}
        assert streamed.model_dump(exclude=ids) == whole.model_dump(exclude=ids)


def test_response_that_is_cut_or_fails_says_so(stack, actor):
    cut = response_events(stack, input="hi", max_output_tokens=4)[-1]
    assert (cut.type, cut.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in cut.response.output] == ["completed", "incomplete"]
    failed = response_events(stack, input="fail")[-1]
    assert (failed.type, failed.response.error.message) == ("response.failed", "asked to")


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"extra_body": {"messages": HELLO}}, "messages"),
        ({"text": "json"}, "text"),
        ({"text": {"format": {"type": "json_schema", "schema": 1}}}, "text.format.schema"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"max_tokens": 9}}, "reasoning"),
        ({"metadata": DEEP}, "metadata"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tool_choice": "required", "stream": True}, "tool_choice"),
    ],
)
def test_response_option_is_refused_by_name(client, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(**{"model": "actor", "input": "hi"} | options)
    assert refusal.value.param == param


def test_native_calls_are_streamed_stored_and_written_by_a_job(stack, actor, tmp_path):
    item, parameters = {"conversation": HELLO}, {"tools": TOOLS[:1]}
    calls = [["call_0", "Weather", PARIS]]
    body = {"items": [{"inputs": item}], "parameters": parameters}
    place = stack.http.post("/api/v1/models/actor/requests", json=body).headers["location"]
    (result,) = stack.http.get(place, params={"wait": 60}).json()["results"]
    assert result["outputs"]["tool_calls"] == calls
    with Client(stack.url, stack.key) as client:
        tokens = client.stream("actor", item, parameters=parameters)
        parts = [part for token in tokens for part in token.tool_calls]
        assert (parts[0]["name"], "".join(part["arguments"] for part in parts)) == (
            "Weather",
            PARIS,
        )
        (tmp_path / "in.jsonl").write_text(json.dumps(item))
        job = client.jobs.create("actor", tmp_path / "in.jsonl", parameters=parameters)
        client.jobs.wait(job["id"])
        client.jobs.download(job["id"], tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["outputs"] == result["outputs"]


def test_owner_stands_for_the_key_on_every_path(stack, actor, tmp_path):
    def owner(ref, key, **parameters):
        body = {"items": [{"inputs": {"conversation": ECHO}}], "parameters": parameters}
        headers = {"Authorization": f"Bearer {key}"}
        reply = stack.http.post(f"/api/v1/models/{ref}/predict", json=body, headers=headers)
        (result,) = reply.json()["results"]
        return result.get("error") or json.loads(result["outputs"]["text"])["owner"]

    manifest = {"steps": [{"name": "actor"}], "output": {"steps": ["actor"]}}
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"kind": "Pipeline", "spec": manifest}))
    stack.register("acting", tmp_path / "pipeline.yaml")
    made = stack.http.post("/api/v1/keys", json={"name": "rival"}, headers=stack.manage_headers)
    mine, theirs = (owner("actor", key) for key in (stack.key, made.json()["key"]))
    assert len({mine, theirs, ""}) == 3
    assert owner("acting", stack.key) == mine
    assert "unknown parameter" in owner("actor", stack.key, owner=theirs)["message"]
