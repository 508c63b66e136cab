"""One budget holds a web process's bodies, what they decode to, their results and their replies."""

import gzip
import io
import socket
import time
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import psutil
import pytest

from batchline.codecs.native.binary_form import MEDIA_TYPE
from tests.inference.protocols.test_grpc import Stub, failure
from tests.support import models, wire
from tests.support.processes import free_port, wait_until
from tests.support.raw_http import connect, head, read_reply

MIB = 2**20
SETTING = "BATCHLINE_BODY_MEMORY_BYTES"
PATH = "/api/v1/models/memory-double/predict"
NPZ = {"Content-Type": "tensor/npz", "Accept": "tensor/npz"}


@pytest.fixture(scope="module")
def web(stack, tmp_path_factory):
    """Its budget is 64 MiB, of which large calls may fill 48 as they arrive and 56 later."""
    port, grpc_port, folder = free_port(), free_port(), tmp_path_factory.mktemp("memory")
    web = stack.start("serve", "--port", port, "--grpc-port", grpc_port, **{SETTING: 64 * MIB})
    web.port, web.url, web.grpc = port, f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
    stack.register("memory-double", models.scale_onnx(folder / "double", shape=[-1]))
    zeros = models.python_model(folder / "zeros", 'return {"y": [np.zeros(n, "f") for n in x]}')
    inputs, outputs = [models.tensor("x", "INT64")], [models.tensor("y", shape=[-1])]
    config = {"signature": {"inputs": inputs, "outputs": outputs}}
    stack.register("memory-zeros", zeros, config, trust_code=True)
    web.wait_until(lambda: stack.status_of("/readyz", web.url) == 200, "it is ready")
    yield web
    web.terminate()


def ones(mib):
    return np.ones((1, mib * MIB // 4), np.float32)


def npz(mib, save=np.savez):
    save(file := io.BytesIO(), x=ones(mib))
    return file.getvalue()


def send(stack, web, body, **headers):
    return stack.http.post(web.url + PATH, content=body, headers=NPZ | headers)


def zeros(stack, web, mib, route="predict"):
    body = {"items": [{"inputs": {"x": mib * MIB // 4}}]}
    url = f"{web.url}/api/v1/models/memory-zeros/{route}"
    return stack.http.post(url, json=body, headers={"Accept": "tensor/npz"})


def is_refused(response):
    return (
        response.status_code == 503
        and SETTING in response.text
        and "retry-after" in response.headers
    )


@contextmanager
def filled(stack, web):
    """A body of 15 MiB stops a byte short, which leaves 11 MiB for other large calls."""
    wait_until(lambda: send(stack, web, npz(15)).status_code == 200)
    with connect(web) as connection:
        start = head("POST", PATH, stack.key, f"Content-Length: {15 * MIB}")
        connection.sendall(start + bytes(15 * MIB - 1))
        yield
    wait_until(lambda: send(stack, web, npz(15)).status_code == 200)


def test_a_body_with_no_memory_left_is_refused_unread_and_small_calls_go_on(stack, web):
    with filled(stack, web), ExitStack() as opened:
        for path, key in [(PATH, stack.key), ("/api/v1/models", stack.manage_key)]:
            connection = opened.enter_context(connect(web))
            connection.settimeout(10)
            connection.sendall(head("POST", path, key, f"Content-Length: {4 * MIB}"))
            status, body = read_reply(connection.makefile("rb"))
            assert (status, SETTING.encode() in body) == (503, True)
        assert is_refused(send(stack, web, iter([npz(6)])))
        assert send(stack, web, npz(1)).status_code == 200


def test_bodies_that_never_come_leave_memory_for_small_calls(stack, web):
    small = {"items": [{"inputs": {"x": [1]}}]}
    wait_until(lambda: send(stack, web, npz(15)).status_code == 200)
    with ExitStack() as opened:
        # Three times these lengths is the whole budget, but for 16 bytes.
        for length in [15 * MIB, *[5 * MIB // 2] * 2, *[2**18 // 3] * 16]:
            connection = opened.enter_context(connect(web))
            connection.sendall(head("POST", PATH, stack.key, f"Content-Length: {length}"))
            assert stack.status_of("/healthz", web.url) == 200
        assert stack.http.post(web.url + PATH, json=small).status_code == 200
    wait_until(lambda: send(stack, web, npz(15)).status_code == 200)


def test_what_a_small_body_unpacks_to_is_counted(stack, web):
    zipped, gzipped = npz(14, np.savez_compressed), gzip.compress(npz(14))
    with filled(stack, web):
        assert is_refused(send(stack, web, zipped))
        assert is_refused(send(stack, web, gzipped, **{"Content-Encoding": "gzip"}))
    assert send(stack, web, zipped).status_code == 200


def test_results_and_polls_are_counted(stack, web):
    stored = web.url + zeros(stack, web, 14, "requests").headers["Location"]
    assert (
        stack.http.get(stored, params={"wait": 60}, headers={"Accept": MEDIA_TYPE}).status_code
        == 200
    )
    with filled(stack, web):
        assert is_refused(zeros(stack, web, 14))
        assert is_refused(stack.http.get(stored, headers={"Accept": MEDIA_TYPE}))
    assert len(stack.http.get(stored, headers={"Accept": MEDIA_TYPE}).content) > 14 * MIB
    assert zeros(stack, web, 14).status_code == 200


def test_a_reply_is_counted_until_it_is_read(stack, web):
    body = b'{"items": [{"inputs": {"x": %d}}]}' % (40 * MIB // 4)
    more = f"Content-Length: {len(body)}", "Accept: tensor/npz"
    with connect(web) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.sendall(head("POST", PATH.replace("double", "zeros"), stack.key, *more) + body)
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        assert is_refused(send(stack, web, npz(6)))
        assert len(read_reply(connection.makefile("rb"))[1]) > 40 * MIB
        wait_until(lambda: send(stack, web, npz(6)).status_code == 200)


def test_a_call_that_could_never_fit_is_not_told_to_try_again(stack, web):
    for response in (send(stack, web, npz(17)), zeros(stack, web, 57)):
        assert (response.status_code, SETTING in response.text) == (413, True)


def test_grpc_shares_the_budget(stack, web):
    stub, request = (
        Stub(web.grpc, stack.key),
        wire.v2_grpc({"x": ones(3)}, model_name="memory-double"),
    )
    with stub.channel:
        with filled(stack, web):
            code, text = failure(stub.call, "ModelInfer", request)
            assert (code, SETTING in text) == (grpc.StatusCode.UNAVAILABLE, True)
            assert SETTING in next(stub.stream(iter([request]))).error_message
        assert len(stub.call("ModelInfer", request).raw_output_contents[0]) == 3 * MIB


def test_a_grpc_stream_that_is_not_read_gives_its_memory_back(stack, web):
    port, grpc_port = free_port(), free_port()
    settings = {SETTING: 64 * MIB, "BATCHLINE_SILENCE_SECONDS": 1}
    hasty = stack.start("serve", "--port", port, "--grpc-port", grpc_port, **settings)
    hasty.url, stub = f"http://127.0.0.1:{port}", Stub(f"127.0.0.1:{grpc_port}", stack.key)
    request = wire.v2_grpc({"x": np.array([3 * MIB // 4])}, model_name="memory-zeros")
    with ExitStack() as cleanup, stub.channel:
        cleanup.callback(hasty.terminate)
        hasty.wait_until(lambda: stack.status_of("/readyz", hasty.url) == 200, "it is ready")
        unread = stub.stream(iter([request] * 18))
        time.sleep(1)
        wait_until(lambda: is_refused(send(stack, hasty, npz(6))), timeout=20)
        # Memory can also be free for a moment before the stream's silence has lasted.
        time.sleep(4)
        wait_until(lambda: send(stack, hasty, npz(6)).status_code == 200, timeout=20)
        code, text = failure(list, unread)
        assert (code, "SILENCE_SECONDS" in text) == (grpc.StatusCode.UNAVAILABLE, True)


def test_refused_grpc_messages_are_freed(stack, web):
    stub = Stub(web.grpc, stack.key)
    request = wire.v2_grpc({"x": ones(10)}, model_name="memory-double")
    with stub.channel, filled(stack, web):
        before = psutil.Process(web.pid).memory_info().rss
        for _ in range(20):
            assert failure(stub.call, "ModelInfer", request)[0] == grpc.StatusCode.UNAVAILABLE
        assert psutil.Process(web.pid).memory_info().rss < before + 100 * MIB


@pytest.mark.parametrize("where", ["predict", "v2", "name"])
def test_millions_of_empty_lists_are_refused_before_they_are_built(stack, web, where):
    lists = b"[" + b"[]," * 3_000_000 + b"[]]"
    tensor = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": %b}]}'
    path, body = {
        "predict": (PATH, b'{"items": [{"inputs": {"x": %b}}]}'),
        "v2": ("/v2/models/memory-double/infer", tensor),
        "name": ("/api/v1/models", b'{"name": %b}'),
    }[where]
    response = stack.http.post(path, content=body % lists, headers=stack.manage_headers)
    assert (response.status_code, "BATCHLINE_MAX_ELEMENTS" in response.text) == (413, True)
