"""The Open Inference Protocol over gRPC, against a live server."""

import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from batchline.codecs import eas
from batchline.codecs.oip.schema import SCHEMA, SERVICE
from batchline.codecs.tensors import ndlist
from batchline.core.data.limits import Limits
from tests.support import wire
from tests.support.models import linear
from tests.support.processes import free_ports, wait_until
from tests.support.wire import spec

Code = grpc.StatusCode


class Stub:
    def __init__(self, address, key):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.metadata = [("authorization", f"Bearer {key}")]

    def method(self, name, kind="unary_unary"):
        response = getattr(SCHEMA, f"{name}Response").FromString
        path = f"/{SERVICE}/{name}"
        return getattr(self.channel, kind)(path, lambda m: m.SerializeToString(), response)

    def call(self, name, request=None, **options):
        request = getattr(SCHEMA, f"{name}Request")() if request is None else request
        options = {"metadata": self.metadata, "timeout": 90} | options
        return self.method(name)(request, **options)

    def stream(self, requests, **options):
        options = {"metadata": self.metadata} | options
        return self.method("ModelStreamInfer", "stream_stream")(requests, **options)


@pytest.fixture
def stub(served):
    stub = Stub(served.grpc, served.key)
    with stub.channel:
        yield stub


def pair(*values, **fields):
    return wire.v2_grpc({"x": np.float32(values)}, **{"model_name": "wire-pair", **fields})


def negatives(response):
    return np.frombuffer(response.raw_output_contents[1], np.float32).tolist()


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code(), raised.value.details()


def queued(served):
    queues = served.http.get("/api/v1/status").json()["queues"]
    return sum(entry["items"] for entry in queues if entry["version"] == "wire-pair@1")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def worker_held(served, stub):
    """Inside, wire-pair is in the middle of a batch of one item, so whatever comes next waits."""
    reached = served.hold.with_suffix(".reached")
    reached.unlink(missing_ok=True)
    served.hold.touch()
    try:
        holder = stub.method("ModelInfer").future(pair(99), metadata=stub.metadata, timeout=90)
        wait_until(reached.exists, "the model to start")
        yield
    finally:
        served.hold.unlink()
    assert negatives(holder.result()) == [-99]


def test_raw_contents_get_raw_and_typed_get_typed(stub):
    response = stub.call("ModelInfer", pair(1, 2, id="a", model_version="1"))
    assert (response.id, response.model_version, negatives(response)) == ("a", "1", [-1, -2])
    x = spec("x", "FP32", [1, 4], contents={"fp32_contents": [1, 2, 3, 4]})
    response = stub.call(
        "ModelInfer", SCHEMA.ModelInferRequest(model_name="wire-linear", inputs=[x])
    )
    assert response.outputs[0].contents.fp32_contents == linear([1, 2, 3, 4]).tolist()


def test_statuses(stub, signing_token):
    def status(request, **options):
        return failure(stub.call, "ModelInfer", request, **options)

    assert status(pair(1, 101)) == (
        Code.INVALID_ARGUMENT,
        "items[1].x: 101.0 is above the maximum, 100",
    )
    assert status(pair(13))[0] == Code.INTERNAL
    assert status(pair(1, model_version="2"))[0] == Code.NOT_FOUND
    assert status(pair(*[0] * 10_001))[0] == Code.RESOURCE_EXHAUSTED
    assert status(pair(1), metadata=())[0] == Code.UNAUTHENTICATED
    narrow = [("authorization", f"Bearer {signing_token}")]
    assert status(pair(1, model_name="wire-echo"), metadata=narrow)[0] == Code.PERMISSION_DENIED
    assert failure(next, stub.stream(iter([pair(1)]), metadata=()))[0] == Code.UNAUTHENTICATED


def test_metadata(stub):
    assert stub.call("ServerLive", metadata=()).live
    assert stub.call("ServerReady", metadata=()).ready
    assert failure(stub.call, "ServerMetadata", metadata=())[0] == Code.UNAUTHENTICATED
    assert stub.call("ServerMetadata").name == "batchline"
    named = SCHEMA.ModelMetadataRequest(name="wire-linear")
    assert stub.call("ModelReady", named).ready
    assert not stub.call("ModelReady", SCHEMA.ModelReadyRequest(name="no-such-model")).ready
    assert stub.call("ModelMetadata", named).inputs[0].shape == [-1, 4]
    assert stub.call("ModelConfig", named).config.input[0].dims == [4]
    assert stub.call("ModelStatistics", named).model_stats[0].version == "1"
    assert "wire-linear" in [entry.name for entry in stub.call("RepositoryIndex").models]


def test_health_and_its_description_need_no_key(stub):
    health = health_pb2_grpc.HealthStub(stub.channel)
    request, serving = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse.SERVING
    assert health.Check(request).status == next(health.Watch(request)).status == serving
    assert failure(health.Check, health_pb2.HealthCheckRequest(service="x"))[0] == Code.NOT_FOUND

    def describe(symbol, metadata=()):
        request = reflection_pb2.ServerReflectionRequest(file_containing_symbol=symbol)
        reflection = reflection_pb2_grpc.ServerReflectionStub(stub.channel)
        (response,) = reflection.ServerReflectionInfo(iter([request]), metadata=metadata)
        return response.file_descriptor_response.file_descriptor_proto[0]

    assert b"HealthCheckRequest" in describe("grpc.health.v1.Health")
    assert b"ModelInferRequest" in describe(SERVICE, stub.metadata)
    assert failure(describe, SERVICE)[0] == Code.UNAUTHENTICATED


def test_a_stream_answers_in_order_and_outlives_a_failure(stub):
    values = [13, 101, *range(20, 90)] * 5
    replies = list(stub.stream(pair(value, id=str(n)) for n, value in enumerate(values)))
    assert [reply.infer_response.id for reply in replies] == list(map(str, range(len(values))))
    for value, reply in zip(values, replies, strict=True):
        if value in (13, 101):
            assert reply.error_message.startswith("items[0]")
        else:
            assert negatives(reply.infer_response) == [-value]


def test_cancelled_and_overdue_calls_leave_the_queue_unrun(served, stub):
    with worker_held(served, stub):
        call = stub.method("ModelInfer").future(pair(1), metadata=stub.metadata)
        requests = queue.Queue()
        requests.put(pair(2, 3))
        stream = stub.stream(iter(requests.get, None))
        wait_until(lambda: queued(served) == 4, "the calls to be queued")
        call.cancel()
        stream.cancel()
        requests.put(None)
        assert failure(stub.call, "ModelInfer", pair(4), timeout=0.3)[0] == Code.DEADLINE_EXCEEDED
        wait_until(lambda: queued(served) == 1, "only the running item to be left", timeout=20)


def test_callers_on_every_protocol_share_a_batch_and_keep_their_own_results(served, stub):
    def post(path, **options):
        return served.http.post(path, **options)

    def by_eas():
        body = wire.eas_request({"x": np.float32(5)}, output_filter=["negative"])
        reply = eas.SCHEMA.PredictResponse.FromString(
            post("/api/predict/wire-pair", content=body).content
        )
        assert list(reply.outputs) == ["negative"]
        return reply.outputs["negative"].float_val[0]

    def by_djl():
        body = post(
            "/predictions/wire-pair", content=ndlist.encode([(None, np.array(4.0))])
        ).content
        return dict(ndlist.decode(body, Limits()))["negative"].item()

    def by_v1():
        reply = post("/v1/models/wire-pair:predict", json={"instances": [3]})
        return reply.json()["predictions"][0]["negative"]

    def by_v2():
        reply = post("/v2/models/wire-pair/infer", content=wire.v2_json({"x": np.float32([2])}))
        return reply.json()["outputs"][1]["data"][0]

    def by_grpc():
        return negatives(stub.call("ModelInfer", pair(1)))[0]

    def batches_of_five_to_eight():
        bucket = 'batchline_batch_size_bucket{le="%s",model="wire-pair",version="1"}'
        lines = dict(line.rsplit(" ", 1) for line in served.http.get("/metrics").text.splitlines())
        return float(lines.get(bucket % 8.0, 0)) - float(lines.get(bucket % 4.0, 0))

    with ThreadPoolExecutor(5) as pool:
        with worker_held(served, stub):
            before = batches_of_five_to_eight()
            calls = [pool.submit(call) for call in (by_grpc, by_v2, by_v1, by_djl, by_eas)]
            wait_until(lambda: queued(served) == 6, "the calls to be queued")
        assert [call.result() for call in calls] == [-1, -2, -3, -4, -5]
    wait_until(lambda: batches_of_five_to_eight() > before, "one batch of five", timeout=20)


def test_stopping_answers_what_a_stream_has_sent_and_then_ends_it(stack, served):
    port, grpc_port = free_ports(2)
    web = stack.start("serve", "--port", port, "--grpc-port", grpc_port)
    stub = Stub(f"127.0.0.1:{grpc_port}", served.key)
    requests = queue.Queue()
    with stub.channel:
        stub.call("ServerLive", wait_for_ready=True)
        stream = stub.stream(iter(requests.get, None))
        with worker_held(served, stub):
            requests.put(pair(7))
            wait_until(lambda: queued(served) == 2, "the request to be queued")
            web.popen.terminate()
            wait_until(lambda: not listens(port), "it to start stopping")
        assert negatives(next(stream).infer_response) == [-7]
        assert failure(next, stream) == (
            Code.UNAVAILABLE,
            "the server is stopping; open a new stream",
        )
        requests.put(None)
    assert web.wait() == 0
    assert "Traceback" not in web.log
