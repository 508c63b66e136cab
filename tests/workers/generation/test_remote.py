"""A remote version of an OpenAI-compatible server, which here is the same installation."""

import json
from itertools import islice

import pytest

from tests.support.generation import ENDLESS, openai_client, register_letters, streaming, text_of
from tests.support.processes import free_port, wait_until

CONFIG = {"runtime_options": {"protocol": "openai"}}


@pytest.fixture(scope="module")
def own(make_module_stack):
    stack, port = make_module_stack(start=False), free_port()
    base = f"http://127.0.0.1:{port}/v1"
    stack.env["BATCHLINE_ALLOWED_URLS"] = base
    stack.start_redis()
    stack.migrate()
    stack.start_worker(BATCHLINE_REMOTE_TOKENS=f"{base}={stack.key}")
    stack.start_web(port=port)
    register_letters(stack, "letters")
    stack.register("forward", f"{base}/models/letters", CONFIG)
    return stack


def test_items_are_forwarded_each_with_its_own_result(own):
    items = [{"prompt": "abc"}, {"messages": [["user", "é$"]]}, {"prompt": "x" * 20_000}]
    parameters = {"max_new_tokens": 9, "stop": ["zz"], "top_k": 5}
    direct, forwarded = (
        own.predict(name, *items, {"prompt": "raise"}, parameters=parameters).json()["results"]
        for name in ("letters", "forward")
    )
    assert forwarded[:2] == direct[:2]
    assert forwarded[1]["outputs"]["text"] == "user:é"
    assert [each["error"]["code"] for each in forwarded[2:]] == ["invalid_input", "model_error"]
    assert "asked to" in forwarded[3]["error"]["message"]


def test_tools_schemas_and_images_arrive_as_they_were_sent(own):
    register_letters(own, "actor", "actor.py")
    own.register("relay", f"{own.url}/v1/models/actor", CONFIG)
    tools = [{"type": "function", "function": {"name": name, "strict": True}} for name in "fg"]
    image = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64,AA==", "detail": "low"},
    }
    with openai_client(own) as client:

        def both(*messages, **options):
            create = client.chat.completions.create
            return [
                create(model=m, messages=messages, tools=tools, **options)
                for m in ("actor", "relay")
            ]

        direct, relayed = both(first := {"role": "user", "content": [image]})
        assert (relayed.choices, relayed.usage) == (direct.choices, direct.usage)
        assert [call.function.name for call in relayed.choices[0].message.tool_calls] == ["f", "g"]
        schema = {"name": "s", "schema": {"properties": {"z": {}, "a": {}}}, "strict": True}
        replies = both(
            first,
            relayed.choices[0].message,
            {"role": "tool", "tool_call_id": "call_0", "content": "echo"},
            response_format={"type": "json_schema", "json_schema": schema},
            parallel_tool_calls=False,
            presence_penalty=0.5,
            frequency_penalty=-1,
            logit_bias={"7": -100},
            reasoning_effort="low",
        )
    direct, relayed = (reply.choices[0].message.content for reply in replies)
    assert relayed == direct
    sent = json.loads(relayed)
    assert sent["prompt"][0] == first
    assert sent["prompt"][1]["reasoning_content"] == "Let me think."
    assert (
        sent["sampling"].items()
        >= {
            "tools": tools,
            "response_format": {"type": "json_schema", "json_schema": schema},
            "parallel_tool_calls": False,
            "presence_penalty": 0.5,
            "frequency_penalty": -1,
            "logit_bias": {"7": -100},
            "reasoning_effort": "low",
        }.items()
    )


@pytest.mark.parametrize("name", ["letters", "forward"])
def test_the_gate_runs_the_examples_of_rolling_and_remote_versions(own, name):
    def move(text):
        example = {"inputs": {"prompt": "ab"}, "parameters": {"max_new_tokens": 3}}
        config = {"examples": [example | {"outputs": {"text": text}}]}
        model, headers = f"/api/v1/models/{name}", own.manage_headers
        own.http.patch(f"{model}/versions/1", json={"config": config}, headers=headers)
        return own.http.put(f"{model}/aliases/gated", json={"version": 1}, headers=headers)

    assert "examples[0].outputs.text: expected abc, got aba" in move("abc").text
    assert move("aba").status_code == 200


def test_stream_is_forwarded_as_it_comes_and_so_is_hanging_up(own):
    with streaming(own, "forward", "slow", max_new_tokens=ENDLESS) as events:
        seen = list(islice(events, 6))
    assert text_of(seen) == "slowsl"
    with own.redis_client() as redis:
        wait_until(lambda: not redis.keys("bl1:queue:*:entries"), "both requests to end")

    headers = {"Last-Event-ID": seen[0]["id"]}
    with streaming(own, "forward", "slow", headers, max_new_tokens=ENDLESS) as events:
        *tokens, last = events
    assert (tokens[:5], last["data"]["error"]["code"]) == (seen[1:], "worker_crashed")


@pytest.mark.parametrize(
    ("path", "reason"), [("/v1/models/org%2Fabsent", "404"), ("/other/v1/models/a", "ALLOWED_URLS")]
)
def test_registration_says_why_it_cannot_forward(own, path, reason):
    with pytest.raises(AssertionError, match=f"(?s)failed:.*{reason}"):
        own.register("broken", own.url + path, CONFIG)
