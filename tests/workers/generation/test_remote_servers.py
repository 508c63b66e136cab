"""A remote version in front of a stand-in for vLLM and its like."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from batchline import Client
from tests.support.generation import openai_client

CONFIG = {"runtime_options": {"protocol": "openai"}}
HELLO = [{"role": "user", "content": "hi"}]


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
        unknown = {"strict": ["top_k", "min_p", "repetition_penalty"], "partial": ["min_p"]}
        if refused := [name for name in unknown.get(body["model"], ()) if name in body]:
            return self.reply(400, json.dumps({"error": {"message": f"Unknown: {refused[0]}"}}))
        if body["model"] == "tgi" and body.get("top_p") == 1:
            error = {"message": "Input validation error: `top_p` must be > 0.0 and < 1.0"}
            return self.reply(200, f"data: {json.dumps({'error': error})}\n\n")
        deltas = [{"content": "Hello"}]
        if "messages" in body and (key := body["messages"][-1]["content"]) != "hi":
            deltas[:0] = [{key: "Let me "}, {key: "think."}]
        choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
        self.reply(200, "".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices))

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
