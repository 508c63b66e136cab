"""What a connection may send, hold and wait for."""

import json
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.support.generation import ENDLESS, register_letters
from tests.support.processes import free_port, wait_until
from tests.support.raw_http import connect, head, read_reply, read_to_end

SILENCE = 1
PATH = "/api/v1/models/probe/predict"
BODY = b'{"items": [{"inputs": {"x": 3}}]}'
# As Java's HttpClient and `curl --http2` send them.
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAARAAAAA")


@pytest.fixture(scope="module")
def web(stack):
    port = free_port()
    web = stack.start("serve", "--port", port, BATCHLINE_SILENCE_SECONDS=SILENCE)
    web.port, web.url = port, f"http://127.0.0.1:{port}"
    web.wait_until(lambda: stack.status_of("/readyz", web.url) == 200, "it is ready")
    yield web
    web.terminate()


def post(stack, length=None, *more, path=PATH):
    return head("POST", path, stack.key, f"Content-Length: {length or len(BODY)}", *more)


def y_of(file):
    status, body = read_reply(file)
    assert status == 200, body
    return json.loads(body)["results"][0]["outputs"]["y"]


def test_an_offer_of_http2_is_declined_and_the_body_is_read(stack, probe, web):
    chunked = head("POST", PATH, stack.key, "Transfer-Encoding: chunked", *H2C)
    requests = [
        [post(stack, None, *H2C) + BODY],
        [post(stack, None, *H2C), BODY],
        [chunked + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)],
    ]
    with connect(web) as connection:
        file = connection.makefile("rb")
        for pieces in requests:
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.02)
            assert y_of(file) == 6
        body = b'{"name": "over-h2c"}'
        length = f"Content-Length: {len(body)}"
        connection.sendall(head("POST", "/api/v1/models", stack.manage_key, length, *H2C) + body)
        assert read_reply(file)[0] == 201


@pytest.mark.parametrize(("size", "status"), [(60_000, 200), (70_000, 431), (300_000, 431)])
def test_a_head_has_a_limit_however_it_arrives(stack, probe, web, size, status):
    with connect(web) as connection:
        connection.sendall(post(stack, None, "Padding: " + "a" * size) + BODY)
        assert read_reply(connection.makefile("rb"))[0] == status


def test_silent_connections_are_closed(stack, probe, web):
    starts = [
        b"",
        post(stack)[:20],
        post(stack) + BODY[:5],
        post(stack, 2**20) + BODY,
        post(stack, path="/api/v1/jobs") + b"--",
        head("POST", PATH, stack.key, "Transfer-Encoding: chunked") + b"5\r\nab",
        head("POST", PATH, "wrong", "Content-Length: 9"),
        head("GET", "/healthz", "") + b"GET /he",
    ]
    with ExitStack() as opened:
        connections = [opened.enter_context(connect(web)) for _ in starts]
        for connection, start in zip(connections, starts, strict=True):
            connection.sendall(start)
        for connection in connections:
            connection.settimeout(20 * SILENCE)
            read_to_end(connection)


def test_slow_bodies_slow_models_and_rests_between_requests_are_no_silence(stack, probe, web):
    with connect(web) as sending, connect(web) as waiting, connect(web) as resting:
        resting.sendall(post(stack) + BODY)
        assert y_of(resting.makefile("rb")) == 6
        probe.hold()
        waiting.sendall(post(stack) + BODY)
        sending.sendall(post(stack))
        for byte in BODY:
            sending.sendall(bytes([byte]))
            time.sleep(2.5 * SILENCE / len(BODY))
        probe.release()
        resting.sendall(post(stack) + BODY)
        assert [y_of(each.makefile("rb")) for each in (sending, waiting, resting)] == [6, 6, 6]


def test_pipelined_requests_and_a_hang_up_leave_nothing(stack, web):
    def hang_up():
        with connect(web) as connection:
            connection.sendall(head("GET", "/admin/login/", "") * 30)
            connection.recv(1)

    process = psutil.Process(web.pid)
    hang_up()
    threads, files = process.num_threads(), process.num_fds()
    for _ in range(30):
        hang_up()
    wait_until(
        lambda: process.num_threads() <= threads + 4 and process.num_fds() <= files + 8,
        lambda: f"{threads} threads and {files} files: {process.num_threads(), process.num_fds()}",
        timeout=30,
    )


def test_a_stream_that_waits_sends_keep_alives(stack, web):
    name = register_letters(stack, "patient", batching={"max_items": 1})
    path = f"{web.url}/api/v1/models/{name}/stream"
    ahead = {"items": [{"inputs": {"prompt": "slow"}}], "parameters": {"max_new_tokens": 19_000}}
    body = {"items": [{"inputs": {"prompt": "abc"}}], "parameters": {"max_new_tokens": 2}}
    with ExitStack() as first:
        running = first.enter_context(stack.http.stream("POST", path, json=ahead)).iter_lines()
        assert "event: token" in running
        with stack.http.stream("POST", path, json=body, timeout=20) as response:
            lines = filter(None, response.iter_lines())
            assert [next(lines), next(lines)] == [": keep-alive"] * 2
            running.close()
            first.close()
            assert "event: done" in list(lines)


@pytest.mark.parametrize("more", [(), H2C], ids=["fast path", "uvicorn"])
def test_a_caller_that_stops_reading_its_stream_is_dropped(stack, web, more):
    name = register_letters(stack, f"unread-{len(more)}")
    # Left to run, this would take three minutes and send over 100 MB.
    asked = {"model": name, "prompt": "slow", "max_tokens": ENDLESS, "n": 8, "logprobs": 20}
    body = json.dumps(asked | {"stream": True, "temperature": 0}).encode()
    process = psutil.Process(web.pid)
    before = peak = process.memory_info().rss

    def is_queued():
        nonlocal peak
        peak = max(peak, process.memory_info().rss)
        queues = stack.http.get("/api/v1/status").json()["queues"]
        return any(queue["version"] == f"{name}@1" for queue in queues)

    with connect(web) as connection:
        connection.sendall(post(stack, len(body), *more, path="/v1/completions") + body)
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        assert is_queued()
        wait_until(lambda: not is_queued(), "the request is cancelled", timeout=120)
        assert b"[DONE]" not in read_to_end(connection)
    assert peak - before < 64 * 2**20
