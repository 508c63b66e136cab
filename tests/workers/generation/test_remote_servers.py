"""A remote version in front of a stand-in for vLLM and its like."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from batchline import Client
from tests.support.generation import openai_client

CONFIG = {"runtime_options": {"protocol": "openai"}}
HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


class Handler(BaseHTTPRequestHandler):
    """The model's name says how it behaves."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        if self.server.hang_ups:
            self.server.hang_ups -= 1
            self.close_connection = True
            return
        unknown = {
            "strict": ["top_k", "min_p", "repetition_penalty", "cache_salt"],
            "partial": ["min_p"],
        }
        if refused := [name for name in unknown.get(body["model"], ()) if name in body]:
            return self.reply(400, json.dumps({"error": {"message": f"Unknown: {refused[0]}"}}))
        if body["model"] == "tgi" and body.get("top_p") == 1:
            error = {"message": "Input validation error: `top_p` must be > 0.0 and < 1.0"}
            return self.reply(200, f"data: {json.dumps({'error': error})}\n\n")
        deltas = [{"content": "Hello"}]
        key = body["messages"][-1]["content"] if "messages" in body else "hi"
        if key == "quote":
            return self.reply(400, json.dumps({"error": {"message": f"Bad: {sorted(body)}"}}))
        if key == "calls":
            deltas = [{"tool_calls": [call]} for call in self.server.calls]
        elif key in ("reasoning", "reasoning_content"):
            deltas[:0] = [{key: "Let me "}, {key: "think."}]
        choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
        own = {"timings": {}} if body["model"] == "llama" else {}
        chunks = [json.dumps({"choices": [choice]} | own) for choice in choices]
        self.reply(200, "".join(f"data: {chunk}\n\n" for chunk in chunks))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.hang_ups = [], 0
        server.base = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def own(make_module_stack, server):
    stack = make_module_stack(start=False)
    stack.env["BATCHLINE_ALLOWED_URLS"] = server.base
    stack.start_redis()
    stack.migrate()
    stack.start_worker()
    stack.start_web()
    stack.register("lenient", f"{server.base}/models/lenient", CONFIG)
    return stack


def text(own, name, **parameters):
    (result,) = own.predict(name, {"prompt": "a"}, parameters=parameters).json()["results"]
    return result.get("error") or result["outputs"]["text"]


def test_options_that_are_off_are_sent_so_that_the_servers_defaults_do_not_apply(own, server):
    assert text(own, "lenient", top_p=1, repetition_penalty=1, top_k=0) == "Hello"
    assert server.bodies[-1].items() >= {"top_p": 1, "repetition_penalty": 1, "top_k": -1}.items()


@pytest.mark.parametrize(("name", "kept"), [("strict", None), ("partial", 1)])
def test_server_is_not_sent_again_an_option_that_it_refused(own, server, name, kept):
    own.register(name, f"{server.base}/models/{name}", CONFIG)
    assert text(own, name) == "Hello"
    server.bodies.clear()
    assert text(own, name) == "Hello"
    assert [(body["top_p"], body.get("repetition_penalty")) for body in server.bodies] == [
        (1, kept)
    ]
    assert "Unknown: min_p" in text(own, name, min_p=0.5)["message"]


def test_server_that_refuses_a_top_p_of_one_in_its_stream_is_called_without(own, server):
    own.register("tgi", f"{server.base}/models/tgi", CONFIG)
    assert text(own, "tgi", top_p=0.5) == text(own, "tgi") == "Hello"
    server.bodies.clear()
    assert text(own, "tgi") == text(own, "tgi", top_p=0.5) == "Hello"
    assert [body.get("top_p") for body in server.bodies] == [None, 0.5]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_passed_on_under_both_names(own, key):
    messages = [{"role": "user", "content": key}]
    with openai_client(own) as client:
        create = client.chat.completions.create
        message = create(model="lenient", messages=messages).choices[0].message
        assert (message.content, message.reasoning) == ("Hello", "Let me think.")
        assert message.reasoning_content == message.reasoning
        chunks = create(model="lenient", messages=messages, stream=True)
        thoughts = [getattr(chunk.choices[0].delta, key, "") for chunk in chunks]
        assert "".join(thoughts) == "Let me think."
        again = create(model="lenient", messages=[*messages, message.model_dump(), *HELLO])
        assert not hasattr(again.choices[0].message, key)
    (result,) = own.predict("lenient", {"messages": [["user", key]]}).json()["results"]
    assert result["outputs"]["reasoning"] == "Let me think."
    with Client(own.url, own.key) as client:
        tokens = client.stream("lenient", {"messages": [["user", key]]})
        assert "".join(token.reasoning for token in tokens) == "Let me think."


def test_connection_that_the_server_closes_is_retried_a_bounded_number_of_times(own, server):
    assert text(own, "lenient") == "Hello"
    server.hang_ups = 2
    assert text(own, "lenient") == "Hello"
    server.hang_ups = 3
    assert "cannot be reached" in text(own, "lenient")["message"]
    assert server.hang_ups == 0


def chat(own, content, name="lenient", **parameters):
    item = {"conversation": [{"role": "user", "content": content}]}
    (result,) = own.predict(name, item, parameters=parameters).json()["results"]
    return result.get("error") or result["outputs"]


def delta(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "calls",
    [
        [delta(1, "a", "f"), delta(2, "b", "g"), delta(1, arguments="[1"), delta(1, arguments="]")],
        [delta(0, "a", "f", "[1"), delta(0, "a", "f", "]"), delta(1, "b", "g", "")],
        [delta(None, "a", "f", "[1]"), delta(None, "b", "g", "{}")],
        [delta(0, "a", None, "["), delta(0, None, "f", "1]"), delta(1, "b", "g")],
    ],
    ids=["in turns", "repeating", "with no index", "named late"],
)
def test_calls_are_read_however_a_server_streams_them(own, server, calls):
    server.calls = calls
    outputs = chat(own, "calls", tools=TOOLS)
    assert outputs["tool_calls"] == [["a", "f", "[1]"], ["b", "g", "{}"]]
    assert outputs["finish_reason"] == "tool_calls"
    one = chat(own, "calls", tools=TOOLS, parallel_tool_calls=False)
    assert one["tool_calls"] == [["a", "f", "[1]"]]


def test_item_fails_if_the_server_ignores_what_was_asked(own, server):
    assert "called no tool" in chat(own, "hi", tools=TOOLS, tool_choice="g")["message"]
    assert server.bodies[-1]["tool_choice"] == {"type": "function", "function": {"name": "g"}}
    server.calls = [delta(0, "a", "f", "{}")]
    assert "another tool" in chat(own, "calls", tools=TOOLS, tool_choice="g")["message"]
    assert "not answer in JSON" in chat(own, "hi", json_schema={})["message"]


def test_llama_cpp_is_recognized_and_sent_its_own_spelling(own, server):
    own.register("llama", f"{server.base}/models/llama", CONFIG)
    chat(own, "hi", "llama", tools=TOOLS, tool_choice="g", repetition_penalty=1.5)
    spelled = {"tools": TOOLS[1:], "tool_choice": "required", "repeat_penalty": 1.5}
    assert server.bodies[-1].items() >= (spelled | {"cache_prompt": False}).items()


def test_each_key_has_a_salt_of_its_own_that_no_error_turns_off(own, server):
    def salt(key):
        body, headers = {"items": [{"inputs": {"prompt": "a"}}]}, {"Authorization": f"Bearer {key}"}
        own.http.post("/api/v1/models/lenient/predict", json=body, headers=headers)
        return server.bodies[-1]["cache_salt"]

    other = own.http.post("/api/v1/keys", json={"name": "other"}, headers=own.manage_headers)
    first, seen = salt(own.key), len(server.bodies)
    assert "cache_salt" in chat(own, "quote")["message"]
    assert {body["cache_salt"] for body in server.bodies[seen:]} == {first}
    assert first == salt(own.key) != salt(other.json()["key"])


def test_server_is_sent_to_fetch_images_only_where_the_version_allows(own, server):
    def image(url):
        return [{"type": "image_url", "image_url": {"url": url}}]

    options = {"protocol": "openai", "image_urls": [f"{server.base}/a"], "share_prefixes": True}
    own.register("seeing", f"{server.base}/models/seeing", {"runtime_options": options})
    server.bodies.clear()
    for name, path in [("lenient", "a/x.png"), ("seeing", "b/x.png"), ("seeing", "a/../x.png")]:
        assert "image_urls" in chat(own, image(f"{server.base}/{path}"), name)["message"]
    assert not server.bodies
    allowed = image(f"{server.base}/a/x.png")
    assert chat(own, allowed, "seeing")["text"] == "Hello"
    (body,) = server.bodies
    assert (body["messages"][0]["content"], "cache_salt" in body) == (allowed, False)
