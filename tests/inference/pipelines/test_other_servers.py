"""A local model joined with a real MLServer, feeding a real Triton."""

import json
import os
import platform
import sys
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from batchline.codecs.oip.schema import SCHEMA, SERVICE
from batchline.core.data.tensors import DTYPES
from batchline.core.data.values import to_array, to_plain
from tests.inference.pipelines.datatypes import assert_same, extremes
from tests.inference.pipelines.graphs import step
from tests.inference.pipelines.served import add_model, add_pipeline, manage, outcomes, ready
from tests.inference.protocols.environments import python_with
from tests.support.models import python_model, tensor
from tests.support.processes import Process, free_ports

pytestmark = [pytest.mark.heavy, pytest.mark.clients, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
# PyTriton's models take no BF16, and typed contents have no field for FP16 either.
TRITON_TYPES = [datatype for datatype in DTYPES if datatype not in ("BF16", "STRING", "DATETIME")]
TYPED = [datatype for datatype in TRITON_TYPES if datatype != "FP16"]
INTO_TRITON = {f"local_{d}": d for d in TRITON_TYPES} | {f"ml_{d}": d for d in TYPED}


def specs(prefix, datatypes, shape=(-1,)):
    return [tensor(prefix + datatype, datatype, shape) for datatype in datatypes]


def start_mlserver(folder, http_port, grpc_port):
    (folder / "echo").mkdir(parents=True)
    server = {"host": "127.0.0.1", "http_port": http_port, "grpc_port": grpc_port}
    server |= {"parallel_workers": 0, "metrics_endpoint": None}
    (folder / "settings.json").write_text(json.dumps(server))
    model = {"name": "echo", "implementation": "mlserver_echo.Echo"}
    model |= {"inputs": specs("", TYPED, [-1, -1]), "outputs": specs("ml_", TYPED, [-1, -1])}
    (folder / "echo" / "model-settings.json").write_text(json.dumps(model))
    (folder / "echo" / "mlserver_echo.py").write_text((HERE / "mlserver_echo.py").read_text())
    command = [python_with("mlserver==1.7.1").with_name("mlserver"), "start", folder]
    return Process(command, folder / "log", cwd=folder)


def start_triton(folder, http_port, grpc_port):
    folder.mkdir()
    kinds = json.dumps({name: DTYPES[datatype].name for name, datatype in INTO_TRITON.items()})
    python = python_with("nvidia-pytriton==0.7.0")
    command = [python, "-P", HERE / "triton_echo.py", http_port, grpc_port, kinds]
    # Triton's Python back end links to the interpreter's library.
    libraries = {"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib", "PYTRITON_HOME": str(folder)}
    path = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    return Process(command, folder / "log", cwd=folder, env=os.environ | libraries | path)


@pytest.fixture(scope="module")
def site(make_module_stack):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("nvidia-pytriton is set up for Linux on x86-64 only")
    ports = free_ports(4)
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    site = make_module_stack(BATCHLINE_ALLOW_CODE=1, BATCHLINE_ALLOWED_URLS=",".join(urls))
    site.ml_http, site.ml_grpc, site.triton_http, site.triton_grpc = urls
    with ExitStack() as running:
        mlserver = start_mlserver(site.folder / "mlserver", *ports[:2])
        running.callback(mlserver.kill)
        triton = start_triton(site.folder / "triton", *ports[2:])
        running.callback(triton.kill)
        for server, url in ((mlserver, site.ml_http), (triton, site.triton_http)):
            server.wait_until(
                lambda url=url: site.status_of("/v2/models/echo/ready", url) == 200, "it is ready"
            )
        local = python_model(
            site.folder / "local", "return {'local_' + k: inputs[k] for k in inputs}"
        )
        signature = {"inputs": specs("", TRITON_TYPES), "outputs": specs("local_", TRITON_TYPES)}
        ready(
            site,
            add_model(site, "local", local, {"signature": signature}),
            add_remote(site, "ml", site.ml_grpc, protocol="grpc-v2", contents="typed"),
        )
        yield site


def add_remote(site, name, server, **options):
    source, config = f"{server}/v2/models/echo", {"runtime_options": options}
    return manage(site, "POST", f"models/{name}/versions", source=source, config=config)


def send(site, ref, rows, datatypes):
    """Each row's outputs as arrays. `datatypes` are theirs, by name."""
    response = site.predict(ref, *({n: to_plain(a) for n, a in row.items()} for row in rows))
    assert response.json()["errors"] == 0, response.text
    return [{n: to_array(v, datatypes[n]) for n, v in row.items()} for row in outcomes(response)]


def rows_of(datatypes, count):
    """Each differs from its neighbours, so that a crossed one shows."""
    values = {datatype: extremes(datatype) for datatype in datatypes}
    return [
        {name: array.take(range(at, at + 6), mode="wrap") for name, array in values.items()}
        for at in range(count)
    ]


def infer(url, request):
    with grpc.insecure_channel(url.removeprefix("http://"), [("grpc.enable_http_proxy", 0)]) as c:
        data = c.unary_unary(f"/{SERVICE}/ModelInfer")(request.SerializeToString())
    return SCHEMA.ModelInferResponse.FromString(data)


def test_mlserver_does_answer_typed_contents_with_typed_contents(site):
    request = SCHEMA.ModelInferRequest(model_name="echo")
    request.inputs.add(name="INT8", datatype="INT8", shape=[1, 1]).contents.int_contents.append(-5)
    response = infer(site.ml_grpc, request)
    assert (response.outputs[0].contents.int_contents, response.raw_output_contents) == ([-5], [])


@pytest.mark.parametrize("protocol", ["grpc-v2", "v2"])
def test_join_of_raw_and_typed_reaches_triton_exactly(site, protocol):
    server = site.triton_grpc if protocol == "grpc-v2" else site.triton_http
    triton = f"triton-{protocol}"
    ready(site, add_remote(site, triton, server, protocol=protocol))
    steps = [step("local"), step("ml"), step(triton, "local", "ml")]
    name = add_pipeline(site, f"mixed-{protocol}", steps, triton)
    # More than the 4 that this Triton takes in a batch.
    rows = rows_of(TRITON_TYPES, 10)
    outputs = {f"out_{name}": datatype for name, datatype in INTO_TRITON.items()}
    for sent, got in zip(rows, send(site, name, rows, outputs), strict=True):
        assert_same({name: sent[datatype] for name, datatype in outputs.items()}, got)
    [stats] = site.http.get(f"/v2/models/{triton}/stats").json()["model_stats"]
    assert stats["inference_stats"]["fail"]["count"] == 0


def test_mlserver_is_called_with_json_over_rest(site):
    ready(site, add_remote(site, "ml-rest", site.ml_http))
    rows = [{d: extremes(d)[:2] for d in TYPED} | {"BYTES": to_array(["é", ""], "STRING")}]
    rows[0]["BYTES"] = to_array(rows[0]["BYTES"], "BYTES")
    [got] = send(site, "ml-rest", rows, {f"ml_{datatype}": datatype for datatype in TYPED})
    assert_same({f"ml_{name}": array for name, array in rows[0].items()}, got)
