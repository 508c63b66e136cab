"""Generation as the clients of OpenAI, DJL Serving and Triton ask for it."""

import json

import openai
import pytest

from tests.support.generation import openai_client, read_events

# The client marks its completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "hi$"}]


@pytest.fixture
def client(stack, letters):
    with openai_client(stack) as client:
        yield client


def test_openai_completion(client):
    reply = client.completions.create(
        model="letters", prompt=["abc", "de.f"], temperature=0, stop=".", n=2, logprobs=2
    )
    assert [(choice.index, choice.text, choice.finish_reason) for choice in reply.choices] == [
        *((index, "abcabcabcabcabca", "length") for index in (0, 1)),
        *((index, "de", "stop") for index in (2, 3)),
    ]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        "letters@1",
        7,
        45,
    )
    logprobs = reply.choices[2].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["d", "e", "."], [0, 1, 2])
    assert logprobs.token_logprobs[0] == max(logprobs.top_logprobs[0].values()) < 0


def test_openai_chat_streams_what_it_answers_whole(client):
    parts = [{"type": "text", "text": "hi$"}]
    asked = {"model": "letters", "messages": [{"role": "user", "content": parts}], "temperature": 0}
    whole = client.chat.completions.create(**asked, frequency_penalty=0, logprobs=True)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("user:hi", "stop")
    assert whole.choices[0].logprobs.content[0].bytes == [ord("u")]
    *chunks, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "user:hi"
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 7
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 7 + ["stop"]
    assert (last.choices, last.usage, last.id) == ([], whole.usage, chunks[0].id)
    client.chat.completions.create(
        model="letters", messages=[*HELLO, whole.choices[0].message.model_dump()], max_tokens=1
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"messages": [HELLO[0] | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content"),
    ],
)
def test_openai_option_is_refused_by_name(client, options, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(
            **{"model": "letters", "messages": HELLO, "stream": stream} | options
        )
    assert refusal.value.param == param


def test_openai_options_that_change_no_answer_are_accepted(client):
    asked = {"model": "letters", "messages": HELLO, "temperature": 0}
    idle = {"metadata": {"a": "b" * 200}, "store": True, "service_tier": "auto"}
    idle |= {"safety_identifier": "u", "parallel_tool_calls": False, "tool_choice": "auto"}
    assert client.chat.completions.create(**asked, **idle).choices[0].message.content == "user:hi"


def test_openai_stream_raises_a_late_failure(client):
    chunks = client.completions.create(model="letters", prompt="raise", temperature=0, stream=True)
    assert next(chunks).choices[0].text == "r"
    with pytest.raises(openai.APIError, match="asked to"):
        list(chunks)


def test_openai_lists_models(client):
    assert client.models.retrieve("letters").created > 0
    assert "letters" in [model.id for model in client.models.list()]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="no-such-model", prompt="a")
    with pytest.raises(openai.BadRequestError, match="does not turn a text into an embedding"):
        client.embeddings.create(model="letters", input="a")


def test_version_waits_as_long_as_openais_client(stack, letters):
    version = stack.http.get("/api/v1/models/letters/versions/1", headers=stack.manage_headers)
    assert version.json()["config"]["batching"]["timeout_ms"] == 600_000


def test_djl_whole_answer(stack, letters):
    parameters = {"details": True, "return_full_text": True, "stop_sequences": ["c"]}
    body = {"inputs": "abc", "parameters": parameters}
    answer = stack.http.post("/predictions/letters", json=body).json()
    tokens = answer["details"].pop("tokens")
    details = {"finish_reason": "stop_sequence", "generated_tokens": 3, "inputs": "abc"}
    assert answer == {"generated_text": "abcab", "details": details}
    assert [(token["id"], token["text"]) for token in tokens] == [(97, "a"), (98, "b"), (99, "c")]
    listed = stack.http.post("/invocations?model_name=letters", json={"inputs": ["a", "b$"]})
    assert listed.json() == [{"generated_text": "a" * 30}, {"generated_text": "b"}]


def test_djl_stream(stack, letters):
    response = stack.http.post("/predictions/letters", json={"inputs": "ab$", "stream": True})
    assert response.headers["content-type"] == "application/jsonlines"
    lines = [json.loads(line) for line in response.iter_lines()]
    assert [line["token"]["text"] for line in lines] == ["a", "b", ""]
    assert [line.get("generated_text") for line in lines] == [None, None, "ab"]
    assert lines[0]["token"]["log_prob"] < 0
    failed = stack.http.post("/predictions/letters", json={"inputs": "raise", "stream": True})
    assert json.loads(failed.text.splitlines()[-1])["details"]["finish_reason"] == "error"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"inputs": ""}, "inputs"),
        ({"inputs": "", "stream": True}, "inputs"),
        ({"inputs": 3}, "inputs"),
        ({"inputs": "a", "parameters": {"num_beams": 2}}, "num_beams"),
        ({"inputs": "a", "parameters": {"details": "yes"}}, "details"),
    ],
)
def test_djl_refusal(stack, letters, body, named):
    response = stack.http.post("/predictions/letters", json=body)
    assert response.status_code == response.json()["code"] == 424
    assert named in response.json()["error"]


def test_triton_generate(stack, letters):
    body = {"id": "7", "text_input": "ab", "max_tokens": 3, "parameters": {"stream": False}}
    named = {"id": "7", "model_name": "letters", "model_version": "1"}
    whole = stack.http.post("/v2/models/letters/generate", json=body)
    assert whole.json() == named | {"text_output": "aba"}
    streamed = stack.http.post("/v2/models/letters/versions/1/generate_stream", json=body)
    expected = [named | {"text_output": letter} for letter in "aba"]
    assert [event["data"] for event in read_events(streamed)] == expected
    refused = stack.http.post("/v2/models/letters/generate", json=body | {"beam_width": 2})
    assert (refused.status_code, "beam_width" in refused.json()["error"]) == (400, True)


def test_openai_embeddings_in_both_encodings(stack, client, tmp_path):
    (tmp_path / "model.py").write_text(
        "import batchline\n"
        "class Lengths(batchline.Runtime):\n"
        "    def predict(self, inputs):\n"
        "        return {'embedding': [[len(text), 0.5] for text in inputs['text']]}\n"
    )
    signature = {
        "inputs": [{"name": "text", "datatype": "STRING", "shape": []}],
        "outputs": [{"name": "embedding", "datatype": "FP32", "shape": [2]}],
    }
    stack.register("lengths", tmp_path, {"signature": signature}, trust_code=True)
    for options in ({}, {"encoding_format": "float"}):
        reply = client.embeddings.create(model="lengths", input=["a", "abc"], **options)
        assert [each.embedding for each in reply.data] == [[1, 0.5], [3, 0.5]]
    with pytest.raises(openai.BadRequestError, match="dimensions"):
        client.embeddings.create(model="lengths", input="a", dimensions=3)
    with pytest.raises(openai.BadRequestError, match="does not generate text"):
        client.completions.create(model="lengths", prompt="a", stream=True)
