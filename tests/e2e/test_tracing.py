"""Spans as a collector receives them, from a real web process and worker."""

import secrets
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from batchline.codecs.oip.schema import SCHEMA
from tests.inference.http.test_coalescing import read_reply, request
from tests.inference.pipelines.graphs import manifest, step
from tests.support import models
from tests.support.probe import HELD, Probe, background, finished, results
from tests.support.processes import free_port, wait_until

CALLER = "00f067aa0ba902b7"


class Collector(BaseHTTPRequestHandler):
    spans = []

    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class Trace:
    def __init__(self, sampled=True):
        self.id = secrets.token_hex(16)
        self.headers = {"traceparent": f"00-{self.id}-{CALLER}-0{int(sampled)}"}

    def spans(self, count=0):
        def mine():
            return [span for span in Collector.spans if span.trace_id.hex() == self.id]

        wait_until(lambda: len(mine()) >= count, lambda: f"{count} spans: {mine()}")
        return {span.name: span for span in mine()}

    def parents(self, count):
        spans = self.spans(count).values()
        names = {span.span_id.hex(): span.name for span in spans} | {CALLER: "caller"}
        return {span.name: names[span.parent_span_id.hex()] for span in spans}


def field(span, name):
    (value,) = (pair.value for pair in span.attributes if pair.key == name)
    return getattr(value, value.WhichOneof("value"))


@pytest.fixture(scope="module")
def probe(make_module_stack):
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        stack = make_module_stack(start=False, BATCHLINE_TRACES_URL=url)
        stack.grpc_port = free_port()
        stack.start_up("--grpc-port", stack.grpc_port)
        yield Probe(stack, "double")
        server.shutdown()


def test_two_callers_traces_lead_to_the_batch_that_they_shared(probe):
    first, second = Trace(), Trace()
    holding = background(probe.predict, HELD)
    wait_until(lambda: HELD in probe.seen)
    calls = [background(probe.predict, 3, 4, headers=first.headers)]
    calls += [background(probe.predict, 5, headers=second.headers)]
    probe.wait_queued(4)
    probe.release()
    assert [results(call.result()) for call in (holding, *calls)] == [[32], [6, 8], [10]]

    edge = "POST /api/v1/models/{ref}/predict"
    assert first.parents(4) == {
        edge: "caller",
        "request double@1": edge,
        "wait": "request double@1",
        "batch double@1": "request double@1",
    }
    spans = first.spans()
    request, batch = spans["request double@1"], spans["batch double@1"]
    assert field(request, "batchline.request.id") == calls[0].result().json()["id"]
    assert field(batch, "batchline.batch.items") == 3
    other = second.spans(4)["batch double@1"]
    assert field(batch, "batchline.batch.id") == field(other, "batchline.batch.id")
    assert request.start_time_unix_nano < batch.start_time_unix_nano < request.end_time_unix_nano


def test_a_trace_that_its_caller_does_not_sample_has_no_spans(probe):
    unsampled, later = Trace(sampled=False), Trace()
    assert results(probe.predict(3, headers=unsampled.headers)) == [6]
    assert finished(probe.stack, probe.submit(4, headers=later.headers)) == [8]
    assert later.parents(4)["batch double@1"] == "request double@1"
    assert unsampled.spans() == {}


def test_a_failure_is_marked_without_the_items_content(probe):
    trace = Trace()
    assert probe.predict(15, headers=trace.headers).status_code == 500
    spans = trace.spans(4)
    assert spans["POST /api/v1/models/{ref}/predict"].status.code == 2
    assert "model_error" in str(spans["request double@1"])
    assert "cannot take" not in str(spans)


def test_a_malformed_traceparent_is_ignored(probe):
    assert results(probe.predict(3, headers={"traceparent": "00-zz", "tracestate": "=,="})) == [6]


def test_a_large_request_is_traced_after_coalesced_ones_on_its_connection(probe):
    stack, trace, pad = probe.stack, Trace(), " " * 2**20
    stack.register("lookup", models.scale_onnx(stack.folder / "lookup"))
    small = request(stack, [1], headers=[f"traceparent: {Trace(False).headers['traceparent']}"])
    large = request(stack, [1], headers=[f"traceparent: {trace.headers['traceparent']}"], pad=pad)
    address = "127.0.0.1", stack.http.base_url.port
    with ExitStack() as opened:
        connections = [
            opened.enter_context(socket.create_connection(address, 60)) for _ in range(16)
        ]
        for senders, text in (connections, small), (connections, small), (connections[-1:], large):
            for connection in senders:
                connection.sendall(text)
            assert {read_reply(connection)[0] for connection in senders} == {200}
    assert trace.parents(4)["batch lookup@1"] == "request lookup@1"


def test_a_pipelines_steps_are_in_its_trace(probe):
    stack, trace = probe.stack, Trace()
    (stack.folder / "pipeline.yaml").write_bytes(manifest([step("double")], "double"))
    stack.register("chain", stack.folder / "pipeline.yaml")
    body = {"items": [{"inputs": {"x": 3}}]}
    stack.http.post("/api/v1/models/chain/predict", json=body, headers=trace.headers)
    assert trace.parents(4)["batch double@1"] == "request double@1"


def test_grpc_calls_join_their_callers_trace(probe):
    trace = Trace()
    request = SCHEMA.ModelInferRequest(model_name="double")
    request.inputs.add(name="x", datatype="INT64", shape=[1]).contents.int64_contents.append(3)
    metadata = [("authorization", f"Bearer {probe.stack.key}"), *trace.headers.items()]
    with grpc.insecure_channel(f"127.0.0.1:{probe.stack.grpc_port}") as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        infer(request.SerializeToString(), metadata=metadata, timeout=60)
    assert trace.parents(4)["ModelInfer"] == "caller"


def test_without_the_setting_nothing_is_wrapped_or_imported():
    code = (
        "import sys, batchline.asgi, inference.serving.context, workers.scheduling.turn\n"
        "run = inference.serving.context.ServingContext.run\n"
        "assert run.__module__ == 'inference.serving.context'\n"
        "assert 'inference.observability.tracing.spans' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
