"""The unmodified clients of Triton, KServe and EAS, against a live server."""

import csv
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.inference.protocols import environments
from tests.support.models import linear

pytestmark = [pytest.mark.heavy, pytest.mark.clients]

TRITON_AND_KSERVE = "tritonclient[http,grpc]==2.75.0", "kserve==0.21.0", "pillow", "msgspec"
REPOSITORY = Path(__file__).parents[3]


def run(*arguments, check=True, **variables):
    inherited = {n: v for n, v in os.environ.items() if not n.lower().endswith("_proxy")}
    result = subprocess.run(
        list(map(str, arguments)),
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=200,
    )
    assert (result.returncode == 0) == check, result.stdout
    return result.stdout


def run_checks(python, name, served, **variables):
    """Run the tests of one file in `clients/` in the client's own environment."""
    file = Path(__file__).parent / "clients" / name
    options = "-q", "--tb=short", "--noconftest", "-c", os.devnull, "-p", "no:cacheprovider"
    addresses = {"SERVER_URL": served.url, "SERVER_GRPC": served.grpc, "SERVER_KEY": served.key}
    run(python, "-m", "pytest", *options, file, **addresses, **variables)


def test_tritonclient(served):
    python = environments.python_with(*TRITON_AND_KSERVE)
    run_checks(python, "triton_checks.py", served, PYTHONPATH=str(REPOSITORY))


def test_kserve_clients(served):
    run_checks(environments.python_with(*TRITON_AND_KSERVE), "kserve_checks.py", served)


def test_eas_prediction(served, signing_token):
    python = environments.python_with("eas-prediction==0.36")
    # The client labels its local time GMT, so it runs as far from UTC as a clock can be.
    run_checks(python, "eas_checks.py", served, SIGNING_TOKEN=signing_token, TZ="XXX-14")


def test_grpcurl_needs_only_reflection(served):
    grpcurl = environments.conda_prefix("grpcurl") / "bin" / "grpcurl", "-plaintext"
    keyed = *grpcurl, "-H", f"authorization: Bearer {served.key}"
    service = "inference.GRPCInferenceService"
    assert {service, "grpc.health.v1.Health"} <= set(run(*keyed, served.grpc, "list").split())
    assert "stream .inference.ModelInferRequest" in run(*keyed, served.grpc, "describe")
    health = run(*grpcurl, served.grpc, "grpc.health.v1.Health/Check")
    assert json.loads(health) == {"status": "SERVING"}

    x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "contents": {"fp32_contents": [1] * 4}}
    call = "-d", json.dumps({"model_name": "wire-linear", "inputs": [x]}), served.grpc
    (output,) = json.loads(run(*keyed, *call, f"{service}/ModelInfer"))["outputs"]
    assert output["contents"]["fp32Contents"] == linear([1] * 4).tolist()
    assert "Unauthenticated" in run(*grpcurl, *call, f"{service}/ModelInfer", check=False)


@pytest.mark.parametrize(
    ("protocol", "model", "options"),
    [
        ("http", "wire-linear", "-b 2"),
        ("http", "wire-pair", "--shape x:1 --shape bias:1 --input-data zero"),
        ("http", "wire-whole", "--shape x:3,2"),
        ("grpc", "wire-linear", "-b 2"),
        ("grpc", "wire-pair", "--shape x:1 --shape bias:1 --input-data zero --streaming --async"),
    ],
)
def test_perf_analyzer(served, tmp_path, protocol, model, options):
    address = served.grpc if protocol == "grpc" else served.url.removeprefix("http://")
    output = run(
        *environments.perf_analyzer(),
        *("-m", model, "-i", protocol, "-u", address, "-f", tmp_path / "report.csv"),
        *("-H", f"authorization:Bearer {served.key}", *options.split()),
        *("--concurrency-range", 4, "--measurement-interval", 1200, "--stability-percentage", 999),
    )
    (report,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0
    assert "Execution count" in output, output
