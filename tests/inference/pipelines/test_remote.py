"""The `remote` runtime, against servers that the tests start on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from msgspec.structs import replace

from batchline import settings
from batchline.core.config.runtime_kinds import choose_runtime
from batchline.core.data.checks import check_rows
from batchline.core.data.tensors import DTYPES
from batchline.core.errors import BatchlineError
from batchline.core.versions import Version
from tests.inference.pipelines.datatypes import assert_same, extremes
from tests.inference.pipelines.served import add_model, manage, outcomes, ready, settled
from tests.support.inspected import inspected, pending
from tests.support.models import config, python_model, tensor, write_files
from tests.support.processes import free_ports
from workers.lifecycle.inspection.messages import InspectionOutcome
from workers.lifecycle.inspection.steps import inspect
from workers.lifecycle.instances import start_instance
from workers.lifecycle.loading import load_version

METADATA = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}],
    "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 2, 2]}],
}


def squares(request):
    xs = request["inputs"][0]["data"]
    data = [x + offset for x in xs for offset in range(4)]
    return 200, {"outputs": [{**METADATA["outputs"][0], "shape": [len(xs), 2, 2], "data": data}]}


class Mock(ThreadingHTTPServer):
    """`pages` answer a GET, and `infer` a POST, with a status, a body and perhaps headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {"/v2/models/m": METADATA}
        self.infer = squares
        self.posts, self.asked = [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """Some callers hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        page = self.server.pages.get(self.path)
        self.answer(*((200, page) if page else (404, {"error": "no such model"})))

    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer(*self.server.infer(self.server.posts[-1]))

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mocks(monkeypatch):
    """One that the server may call, and one that it may not."""
    with Mock() as allowed, Mock() as other:
        monkeypatch.setattr(settings, "BATCHLINE_ALLOWED_URLS", [allowed.url])
        yield allowed, other
        allowed.shutdown()
        other.shutdown()


@pytest.fixture
def connect(tmp_path):
    """Inspects and loads in this process. The result runs one batch of rows."""

    def connect(url, more=None, **options):
        version = pending(
            {"runtime": "remote", "runtime_options": {"url": url, **options}, **(more or {})}
        )
        reports = []
        inspect(version, tmp_path, "cpu", reports.append)
        last = [report for report in reports if isinstance(report, InspectionOutcome)][-1]
        version = Version("uid", "model", 1, last.config, last.inspection, True)
        executor = load_version(version, tmp_path, "cpu")

        def run(*rows):
            rows = [row if isinstance(row, dict) else {"x": row} for row in rows]
            return executor.run(check_rows(version.signature, rows).blocks).rows()

        run.version = version
        return run

    return connect


def test_signature_is_the_servers_and_flat_data_takes_its_shape(mocks, connect):
    run = connect(f"{mocks[0].url}/v2/models/m")
    assert [str(spec) for spec in run.version.signature.outputs] == ["FP32 of shape [2, 2]"]
    mocks[0].posts.clear()
    assert [row["y"].tolist() for row in run(0, 10)] == [[[0, 1], [2, 3]], [[10, 11], [12, 13]]]
    assert len(mocks[0].posts) == 1


@pytest.mark.parametrize("protocol", ["v2", "grpc-v2"])
def test_address_that_is_not_allowed_is_not_called(mocks, connect, monkeypatch, protocol):
    allowed, other = mocks
    monkeypatch.setattr(settings, "BATCHLINE_ALLOWED_URLS", [f"{allowed.url}/v2/models/m"])
    for url in (f"{other.url}/v2/models/m", f"{allowed.url}/v2/models/m2"):
        with pytest.raises(BatchlineError, match="BATCHLINE_ALLOWED_URLS"):
            connect(url, protocol=protocol)
    assert not allowed.asked + other.asked


def test_only_allowed_paths_are_asked_with_the_token_for_them(mocks, connect, monkeypatch):
    allowed, other = mocks
    monkeypatch.setattr(settings, "BATCHLINE_ALLOWED_URLS", [f"{allowed.url}/v2/models/m"])
    tokens = [f"{other.url}=theirs", f"{allowed.url}=wide", f"{allowed.url}/v2/models/m=own=="]
    monkeypatch.setattr(settings, "BATCHLINE_REMOTE_TOKENS", tokens)
    monkeypatch.setenv("HTTP_PROXY", other.url)
    connect(f"{allowed.url}/v2/models/m/infer")
    paths = ["/v2/models/m", "/v2/models/m/config"]
    assert set(allowed.asked) == {(path, "Bearer own==") for path in paths}
    assert not other.asked


SEEING = """
import gc, os, sys
import batchline

class Translator(batchline.Translator):
    def load(self, path, model):
        gc.unfreeze()
        held = [each for each in gc.get_objects() if type(each).__name__ == "Grant"]
        assert "theirs" not in str(held) and "own" in str(held)
        assert not [name for name in os.environ if name.startswith("BATCHLINE")]
        assert "batchline.settings" not in sys.modules
        return model
"""


@pytest.mark.parametrize("api", ["v1", "v2"])
def test_models_process_gets_its_own_token_and_no_setting(mocks, monkeypatch, tmp_path, api):
    server = mocks[0]
    url = f"{server.url}/{api}/models/m"
    if api == "v1":
        server.pages["/v1/models/m"] = {"name": "m"}
        server.infer = lambda request: (200, {"predictions": request["instances"]})
    tokens = [f"{server.url}/{api}/models/other=theirs", f"{url}=own"]
    monkeypatch.setattr(settings, "BATCHLINE_REMOTE_TOKENS", tokens)
    monkeypatch.setenv("BATCHLINE_REMOTE_TOKENS", ",".join(tokens))
    given = {"runtime": "remote", "runtime_options": {"url": url}, "translator": "python"}
    given |= {"examples": [{"inputs": {"x": 1}}]} | (config() if api == "v1" else {})
    folder = write_files(tmp_path, {"translator.py": SEEING})

    inspected(folder, given)
    assert (f"/{api}/models/m", "Bearer own") in server.asked
    monkeypatch.setattr(settings, "BATCHLINE_ALLOWED_URLS", [])
    with pytest.raises(BatchlineError, match="BATCHLINE_ALLOWED_URLS"):
        inspected(folder, given)


def test_call_ends_before_a_run_timeout_that_is_shorter_than_its_own(mocks, connect, tmp_path):
    version = connect(f"{mocks[0].url}/v2/models/m", timeout_ms=200_000).version
    instance = start_instance(version, tmp_path, "cpu", None, shared=True)
    edited = replace(version.config.batching, run_timeout_ms=300)
    instance.version = replace(version, config=replace(version.config, batching=edited))
    released = threading.Event()
    mocks[0].infer = lambda request: released.wait(100) and squares(request)
    (error,) = instance.run(check_rows(version.signature, [{"x": 1}]).blocks).rows()
    released.set()
    assert "no answer within the batch's run_timeout_ms" in error.message


def test_redirect_is_not_followed(mocks, connect):
    allowed, other = mocks
    run = connect(f"{allowed.url}/v2/models/m")
    allowed.infer = lambda _: (307, {}, [("Location", f"{other.url}/v2/models/m/infer")])
    assert "redirect" in run(1)[0].message
    assert not other.posts


def test_unavailable_server_is_tried_a_bounded_number_of_times(mocks, connect):
    server = mocks[0]
    run = connect(f"{server.url}/v2/models/m", retries=2)
    server.posts.clear()
    server.infer = lambda request: squares(request) if len(server.posts) == 3 else (503, b"busy")
    assert run(1)[0]["y"].sum() == 10
    server.posts.clear()
    server.infer = lambda _: (503, b"busy")
    assert {str(error) for error in run(*range(8))} == {"the remote server answered 503: busy"}
    assert len(server.posts) == 3


def test_item_that_the_server_refuses_or_hangs_on_fails_alone(mocks, connect):
    def infer(request):
        xs = request["inputs"][0]["data"]
        time.sleep(5 * (7 in xs))
        return (400, {"error": "unlucky"}) if 13 in xs else squares(request)

    run = connect(f"{mocks[0].url}/v2/models/m", timeout_ms=1000)
    mocks[0].infer = infer
    good, refused = run(1, 13)
    hung, also_good = run(7, 2)
    assert (good["y"].sum(), also_good["y"].sum()) == (10, 14)
    assert (refused.code, refused.message) == (
        "model_error",
        "the remote server answered 400: unlucky",
    )
    assert "no answer in 1000 ms" in hung.message


@pytest.mark.parametrize(
    "reply",
    [
        b"<html>",
        {"outputs": []},
        {"outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 2, 2], "data": [1]}]},
        {"outputs": [{"name": "y", "datatype": "FP32", "shape": [2, 2, 2], "data": [1] * 8}]},
        {"outputs": [{"name": "y", "datatype": "FP32", "shape": [10**12], "data": []}]},
        {"outputs": [{"name": "y", "datatype": "INT8", "shape": [1, 2, 2], "data": [300] * 4}]},
        {"outputs": [{"name": "y", "datatype": "FP64", "shape": [1, 2, 2], "data": [1e300] * 4}]},
    ],
)
def test_reply_that_does_not_fit_is_the_servers_fault(mocks, connect, reply):
    run = connect(f"{mocks[0].url}/v2/models/m")
    mocks[0].infer = lambda _: (200, reply)
    assert run(1)[0].code == "invalid_output"


def test_kserve_v1_has_no_metadata_so_an_example_serves(mocks, connect):
    server = mocks[0]
    server.pages["/v1/models/m"] = {"name": "m", "ready": True}
    server.infer = lambda r: (200, {"predictions": [i["a"] + sum(i["b"]) for i in r["instances"]]})
    run = connect(
        f"{server.url}/v1/models/m:predict", {"examples": [{"inputs": {"a": 1, "b": [2]}}]}
    )
    rows = run({"a": 2**60, "b": [1]}, {"a": 1, "b": [1]})
    assert [row["predictions"].item() for row in rows] == [2**60 + 1, 2]


def test_translator_in_front_makes_a_transformer(mocks, connect, tmp_path):
    server = mocks[0]
    server.pages["/v2/models/m"] = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 2]}],
    }
    server.infer = lambda request: (200, {"outputs": [request["inputs"][0] | {"name": "y"}]})
    translator = {"name": "table", "options": {"columns": ["age", "height"]}}
    [row] = connect(f"{server.url}/v2/models/m", {"translator": translator})(
        {"height": 2, "age": 1}
    )
    assert (server.posts[-1]["inputs"][0]["data"], row["y"].tolist()) == ([1, 2], [1, 2])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "missing key `url`"),
        ({"url": "http://localhost/predict"}, "/v2/models/NAME"),
        ({"url": "http://me:secret@localhost/v2/models/m"}, "no password"),
        ({"url": "http://localhost/v1/models/m", "protocol": "grpc-v2"}, "/v1/models"),
    ],
)
def test_bad_options_are_refused_when_saved(options, words):
    with pytest.raises(BatchlineError, match=words):
        choose_runtime(pending({"runtime": "remote", "runtime_options": options}).config, ["a"])


@pytest.fixture(scope="module")
def site(make_module_stack):
    """batchline as the other server. The pool `front` calls it, and the default pool answers."""
    site = make_module_stack(start=False, BATCHLINE_ALLOW_CODE=1)
    site.start_redis()
    site.migrate()
    port, grpc_port = free_ports(2)
    site.urls = [f"http://127.0.0.1:{each}" for each in (port, grpc_port)]
    site.tokens = [f"{url}={site.key}" for url in site.urls]
    site.start_worker()
    site.start_worker(
        "front",
        BATCHLINE_ALLOWED_URLS=site.urls[0],
        BATCHLINE_REMOTE_TOKENS=",".join(site.tokens),
    )
    site.start_web("--grpc-port", grpc_port, port=port)
    specs = [tensor(datatype, datatype, [-1]) for datatype in DTYPES]
    site.signature = {"signature": {"inputs": specs, "outputs": specs}}
    echo = python_model(site.folder / "echo", "return inputs")
    double = python_model(site.folder / "double", 'return {"y": 2 * x}')
    ready(
        site,
        add_model(site, "echo", echo, site.signature),
        add_model(site, "double", double, config()),
    )
    return site


@pytest.mark.parametrize(
    ("protocol", "contents"),
    [("v2", None), ("v2", "typed"), ("grpc-v2", None), ("grpc-v2", "typed"), ("v1", None)],
)
def test_every_datatype_is_exact(site, connect, monkeypatch, protocol, contents):
    monkeypatch.setattr(settings, "BATCHLINE_ALLOWED_URLS", site.urls)
    monkeypatch.setattr(settings, "BATCHLINE_REMOTE_TOKENS", site.tokens)
    url = f"{site.urls[protocol == 'grpc-v2']}/{protocol[-2:]}/models/echo"
    run = connect(url, site.signature, protocol=protocol, contents=contents)
    sent = {datatype: extremes(datatype) for datatype in DTYPES}
    if (protocol, contents) == ("v2", "typed"):
        assert "not UTF-8" in run(sent)[0].message
        sent["BYTES"] = np.array([b"text\0"], object)
    backwards = {name: array[::-1] for name, array in sent.items()}
    for expected, got in zip([sent, backwards], run(sent, backwards), strict=True):
        assert_same(expected, got)


def test_url_is_registered_as_a_source_and_called_in_another_protocol(site):
    url = f"{site.urls[0]}/v2/models/double"
    assert site.register("front", url, {"pool": "front"}) == "front@1"
    assert outcomes(site.predict("front", {"x": 1}, {"x": 2})) == [{"y": 2}, {"y": 4}]
    reply = site.http.post("/v1/models/front:predict", json={"instances": [3]})
    assert reply.json() == {"predictions": [6]}

    # The default pool's worker was allowed no address.
    refused = settled(site, manage(site, "POST", "models/closed/versions", source=url))
    assert "BATCHLINE_ALLOWED_URLS" in refused["error"]
