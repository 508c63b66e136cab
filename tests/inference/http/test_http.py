"""The same routes however they are reached: any HTTP client's habits, `runserver`, `APIClient`."""

import gzip
import io
import json
import socket
import sys
import time
from itertools import pairwise
from pathlib import Path
from random import Random

import httpx
import numpy as np
import pytest

from tests.support import models
from tests.support.probe import results
from tests.support.processes import Process, free_port
from tests.support.raw_http import read_reply

PATH = "/api/v1/models/probe/predict"
BODY = b'{"items": [{"inputs": {"x": 3}}, {"inputs": {"x": "a"}}]}'
EXPECTED = [6, "invalid_input"]


@pytest.fixture
def connection(stack):
    with socket.create_connection(("127.0.0.1", httpx.URL(stack.url).port), 60) as opened:
        yield opened


def head(stack, length, *more, version="1.1"):
    lines = [f"POST {PATH} HTTP/{version}", "Host: a", f"Authorization: Bearer {stack.key}"]
    return "\r\n".join([*lines, f"Content-Length: {length}", *more, "", ""]).encode()


def test_pipelined_requests_are_answered_in_order(stack, probe, connection):
    bodies = [BODY.replace(b"3", digit) for digit in (b"3", b"4", b"5")]
    connection.sendall(b"".join(head(stack, len(body)) + body for body in bodies))
    file = connection.makefile("rb")
    answers = [json.loads(read_reply(file)[1])["results"][0]["outputs"]["y"] for _ in bodies]
    assert answers == [6, 8, 10]


@pytest.mark.parametrize("seed", range(4))
def test_requests_cut_anywhere_are_answered_in_order(stack, probe, connection, seed):
    """Ordinary requests and others take different paths through the server."""
    random = Random(seed)
    chunked = head(stack, 0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
    stream, expected = b"", []
    for value in range(20, 50):
        body = BODY.replace(b"3", b"%d" % value)
        ordinary = head(stack, len(body)) + body
        text, answer = random.choice(
            [(ordinary, 2 * value)] * 3
            + [(chunked + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), 2 * value)]
            + [(b"GET /healthz HTTP/1.1\r\n\r\n", None)]
        )
        stream += text + b"|" * random.randrange(2)
        expected.append(answer)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for piece in stream.split(b"|"):
        cuts = sorted([0, len(piece), *(random.randint(0, len(piece)) for _ in range(seed))])
        for start, stop in pairwise(cuts):
            connection.sendall(piece[start:stop])
            time.sleep(random.choice([0, 0.001, 0.01]))
    file = connection.makefile("rb")
    replies = [json.loads(read_reply(file)[1]).get("results") for _ in expected]
    assert [reply and reply[0]["outputs"]["y"] for reply in replies] == expected


@pytest.mark.parametrize("seed", range(3))
def test_large_bodies_cut_anywhere_end_where_they_should(stack, probe, connection, seed):
    """A large body is read apart from the stream, which must go on right after it."""
    random, values = Random(seed), range(20, 32)
    assert results(stack.http.post(PATH, content=BODY)) == EXPECTED
    file = connection.makefile("rb")
    for pair in zip(values[::2], values[1::2], strict=True):
        stream = b""
        for value in pair:
            body = BODY.replace(b"3", b" " * random.choice([0, 2**16, 2**20]) + b"%d" % value)
            stream += head(stack, len(body)) + body
        cuts = sorted([0, 500, *(random.randrange(len(stream)) for _ in range(seed)), len(stream)])
        for start, stop in pairwise(cuts):
            connection.sendall(stream[start:stop])
            time.sleep(0.01)
        replies = [json.loads(read_reply(file)[1])["results"][0]["outputs"]["y"] for _ in pair]
        assert replies == [2 * value for value in pair]


def test_a_large_body_that_breaks_off_is_not_answered(stack, probe, connection):
    assert results(stack.http.post(PATH, content=BODY)) == EXPECTED
    connection.sendall(head(stack, 2**20) + BODY)
    connection.shutdown(socket.SHUT_WR)
    assert connection.recv(1) == b""
    assert results(stack.http.post(PATH, content=BODY)) == EXPECTED


@pytest.mark.parametrize("more", ["Content-Length: 1", "Transfer-Encoding: chunked", "A b: c"])
def test_a_head_that_a_proxy_could_read_otherwise_is_refused(stack, probe, connection, more):
    connection.sendall(head(stack, len(BODY), more) + BODY)
    assert read_reply(connection.makefile("rb"))[0] == 400


def test_a_client_that_waits_for_continue_is_told_to(stack, probe, connection):
    file = connection.makefile("rb")
    connection.sendall(head(stack, len(BODY), "Expect: 100-continue"))
    assert read_reply(file) == (100, b"")
    connection.sendall(BODY)
    assert read_reply(file)[0] == 200


@pytest.mark.parametrize(("version", "more"), [("1.0", []), ("1.1", ["Connection: close"])])
def test_a_connection_is_closed_when_the_client_asks(stack, probe, connection, version, more):
    connection.sendall(head(stack, len(BODY), *more, version=version) + BODY)
    assert connection.makefile("rb").read().endswith(b"}]}")


def test_a_chunked_body_is_read(stack, probe):
    assert results(stack.http.post(PATH, content=iter([BODY[:9], BODY[9:]]))) == EXPECTED


def test_a_compressed_body_is_read(stack, probe):
    headers = {"Content-Encoding": "gzip"}
    assert results(stack.http.post(PATH, content=gzip.compress(BODY), headers=headers)) == EXPECTED


def test_a_body_over_the_limit_is_refused_before_it_is_sent(stack, probe, connection):
    connection.sendall(head(stack, 2**30))
    status, body = read_reply(connection.makefile("rb"))
    assert (status, b"BATCHLINE_MAX_BODY_BYTES" in body) == (413, True)


def test_limits_are_settings(stack, probe, make_stack):
    limits = {"MAX_BODY_BYTES": 1000, "MAX_ITEMS": 3, "MAX_ELEMENTS": 2, "MAX_DEPTH": 2}
    small = make_stack(start=False)
    small.env, small.http.headers = stack.env, stack.http.headers
    small.start_web(**{f"BATCHLINE_{name}": value for name, value in limits.items()})
    assert "MAX_BODY_BYTES" in small.http.post(PATH, content=iter([b" " * 600] * 2)).text
    assert "MAX_ITEMS" in small.predict("probe", *[{"x": 1}] * 4).text
    assert "MAX_ELEMENTS" in small.predict("probe", *[{"x": 1}] * 3).text
    assert "MAX_DEPTH" in small.predict("probe", {"x": [[[1]]]}).text
    assert results(small.predict("probe", *[{"x": 1}] * 2)) == [2, 2]


def test_an_endless_head_is_refused(connection):
    connection.sendall(b"POST /")
    with pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(10_000):
            connection.sendall(b"a" * 2**14)


def test_a_wrong_method_names_the_right_one(stack):
    response = stack.http.get(PATH)
    assert (response.status_code, response.headers["Allow"]) == (405, "POST")


def test_tensor_files_go_in_and_come_out(stack, probe):
    file = io.BytesIO()
    np.savez(file, x=np.array([3, 4]))
    assert results(stack.http.post(PATH, content=file.getvalue())) == [6, 8]
    response = stack.http.post(PATH, content=file.getvalue(), headers={"Accept": "tensor/npz"})
    assert np.load(io.BytesIO(response.content))["y"].tolist() == [6, 8]
    assert response.headers["Batchline-Version"] == "probe@1"
    refused = stack.http.post(PATH, content=BODY, headers={"Accept": "tensor/npz"})
    assert refused.json()["error"]["message"].startswith("items[1].x: expected INT64")


def test_files_are_items(stack, tmp_path):
    predict = 'return {"y": [len(file) * parameters.get("times", 1) for file in x]}'
    signature = {"inputs": [models.tensor("x", "BYTES")], "outputs": [models.tensor("y", "INT64")]}
    source = models.python_model(tmp_path, predict, parameters=True)
    path = (
        f"/api/v1/models/{stack.register('sizes', source, {'signature': signature}, True)}/predict"
    )
    files = [("file", ("a", b"\xff" * 5)), ("file", ("a", b"\xff" * 3_000_000))]
    twice = {"parameters": '{"times": 2}'}
    assert results(stack.http.post(path, files=files, data=twice)) == [10, 6_000_000]
    assert results(stack.http.post(path, content=b"\xff\xd8\xff", params=twice)) == [6]
    retry = {"files": files[:1], "headers": {"Idempotency-Key": "form"}}
    attempts = [stack.http.post(path.replace("predict", "requests"), **retry) for _ in range(2)]
    assert attempts[0].json()["id"] == attempts[1].json()["id"]
    assert stack.http.post(path, content=b"\xff", params={"time": 2}).status_code == 400


def test_the_views_work_under_runserver(stack, probe, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    manage = Path(__file__).parents[3] / "manage.py"
    command = [sys.executable, manage, "runserver", "--noreload", url.removeprefix("http://")]
    server = Process(command, tmp_path / "log", env=stack.env)
    try:
        server.wait_until(lambda: stack.status_of("/readyz", url) == 200, "it is ready")
        assert results(stack.http.post(url + PATH, content=BODY)) == EXPECTED
        tensor = {"name": "x", "datatype": "INT64", "shape": [1], "data": [4]}
        response = stack.http.post(f"{url}/v2/models/probe/infer", json={"inputs": [tensor]})
        assert response.json()["outputs"][0]["data"] == [8]
        assert stack.http.post(url + PATH, headers={"Authorization": "Bearer x"}).status_code == 401
    finally:
        server.kill()


def test_the_views_give_the_same_replies_to_apiclient(stack, probe):
    printed = stack.python(f"""
from rest_framework.test import APIClient
client = APIClient(headers={{"Authorization": "Bearer {stack.key}"}})
print(client.post({PATH!r}, {json.loads(BODY)!r}, format="json").content.decode())
stored = client.post({PATH.replace("predict", "requests")!r}, {json.loads(BODY)!r}, format="json")
print(client.get(stored["Location"] + "?wait=60").content.decode())
""")
    served = stack.http.post(PATH, content=BODY).json() | {"id": None}
    assert [json.loads(line) | {"id": None} for line in printed.splitlines()] == [served] * 2
