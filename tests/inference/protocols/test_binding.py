"""What the other servers' formats refuse to guess: a parameter's name, and the first axis."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from batchline.codecs import kserve_v1
from batchline.codecs.djl import tensor_json
from batchline.codecs.native import json_body
from batchline.codecs.native.whole_inputs import bind_whole
from batchline.codecs.oip import common
from batchline.codecs.tensors import binding
from batchline.core.config.version_config import parse_config
from batchline.core.data.limits import Limits
from batchline.core.errors import BadRequest, InvalidInput
from batchline.core.versions import InspectionResult, Version
from tests.inference.protocols.test_grpc import Stub, failure, pair
from tests.support.models import config, tensor

LIMITS = Limits()


def version_of(shape=(), parameters=(), runs_alone="", **more):
    given = config(shape=shape, **more)
    given["signature"]["parameters"] = list(parameters)
    parsed = parse_config(given)
    return Version("uid", "m", 1, parsed, InspectionResult(parsed.signature, runs_alone))


def v1(version, **body):
    return kserve_v1.read_request(json.dumps(body).encode(), version, LIMITS)[0]


def djl(version, **body):
    return tensor_json.read_request(json.dumps(body).encode(), version, LIMITS)[0]


RATED = version_of(
    parameters=[{"name": name, "type": "number", "default": 1} for name in ("rate", "timeout_s")]
)


@pytest.mark.parametrize("read", [v1, djl])
@pytest.mark.parametrize("name", ["Rate", "rate_pct", "raet"])
def test_slip_in_a_parameters_name_is_refused(read, name):
    with pytest.raises(InvalidInput, match=f"parameters.{name}: .*did you mean rate"):
        read(RATED, inputs=[1], parameters={name: 2})


def test_unrelated_parameters_and_the_protocols_own_are_left_out():
    given = {"timeout": 5, "triton_rate": 1, "trace_id": "a", "rate": 2, "rate_limit": 9}
    assert common.declared_parameters(RATED.signature, given) == {"rate": 2}
    unchecked = replace(RATED.signature, any_parameters=True)
    assert list(common.declared_parameters(unchecked, given)) == ["trace_id", "rate", "rate_limit"]
    with pytest.raises(BadRequest, match="more than 64 unknown"):
        common.declared_parameters(RATED.signature, {f"p{n}": n for n in range(65)})


@pytest.mark.parametrize("read", [v1, djl])
@pytest.mark.parametrize("field", [{"rate": 2}, {"params": {"rate": 2}}, {"Parameters": {}}])
def test_parameter_in_a_field_that_is_not_read_is_refused(read, field):
    with pytest.raises(BadRequest, match='parameters go in a JSON body, as "parameters"'):
        read(RATED, inputs=[1], **field)
    assert read(RATED, inputs=[1], client="me").count == 1
    assert read(version_of(), inputs=[1], **field).count == 1


def test_slips_are_refused_on_every_route(served):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    slip = {"parameters": {"Scale": 2}}
    for path, request in {
        "/v2/models/wire-pair/infer": {"json": {"inputs": [tensor], **slip}},
        "/v1/models/wire-pair:predict": {"json": {"instances": [1], **slip}},
        "/predictions/wire-pair": {"json": {"inputs": [1], **slip}},
        "/predictions/wire-pair?Scale=2": {"json": {"inputs": [1]}},
        "/models/wire-pair/invoke": {"data": {"data": "[1]", "Scale": "2"}},
    }.items():
        reply = served.http.post(path, **request)
        assert (reply.status_code, "scale" in reply.text) == (400, True), path


def test_slip_is_refused_over_grpc(served):
    request = pair(1)
    request.parameters["Scale"].int64_param = 2
    stub = Stub(served.grpc, served.key)
    with stub.channel:
        _, details = failure(stub.call, "ModelInfer", request)
    assert details == "parameters.Scale: unknown parameter; did you mean scale?"


def test_caller_may_name_the_signature_that_the_version_serves():
    version = version_of(runtime_options={"signature_key": "score"})
    assert v1(version, inputs=[1], signature_name="score").count == 1
    with pytest.raises(BadRequest, match="serves 'score', not 'embed'"):
        v1(version, inputs=[1], signature_name="embed")


WAYS_TO_SPLIT = {
    "v2": lambda v, rows: binding.bind_by_first_axis(v, {"x": np.float32(rows)}, LIMITS),
    "by rank": lambda v, rows: binding.bind_by_rank(v, [(None, np.float32(rows))], LIMITS)[0],
    "client": lambda v, rows: bind_whole(v, {"x": rows}, False, {}, LIMITS),
    "v1 rows": lambda v, rows: v1(v, instances=[{"x": row} for row in rows]),
    "v1 columns": lambda v, rows: v1(v, inputs=rows),
    "djl": lambda v, rows: djl(v, instances=[{"x": row} for row in rows]),
}


@pytest.mark.parametrize("split", WAYS_TO_SPLIT.values(), ids=WAYS_TO_SPLIT)
def test_first_axis_in_doubt_is_not_split(split):
    in_doubt = version_of([1], runs_alone="its rows affect each other")
    with pytest.raises(BadRequest, match=r"`batchifier: none` if .* `batchifier: stack` if"):
        split(in_doubt, [[1], [2], [3]])
    assert split(in_doubt, [[1]]).count == 1
    declared = version_of([1], runs_alone="its rows affect each other", batchifier="stack")
    assert split(declared, [[1], [2], [3]]).count == 3


def native(version, rows):
    body = json.dumps({"items": [{"inputs": row} for row in rows]}).encode()
    return json_body.read_request(body, LIMITS).check(version.signature, LIMITS)


SPACED = {"floor area": [40.0, 55.0], "rooms": [1.0, 2.0]}
SPACED_ROWS = [{"floor area": 40, "rooms": 1}, {"floor area": 55, "rooms": 2}]
SPACED_ARRAYS = {name: np.array(column) for name, column in SPACED.items()}
WAYS_TO_NAME = {
    "native": lambda v: native(v, SPACED_ROWS),
    "v2": lambda v: binding.bind_by_first_axis(v, SPACED_ARRAYS, LIMITS),
    "by rank": lambda v: binding.bind_by_rank(v, [*SPACED_ARRAYS.items()], LIMITS)[0],
    "client": lambda v: bind_whole(v, SPACED, True, {}, LIMITS),
    "v1 rows": lambda v: v1(v, instances=SPACED_ROWS),
    "v1 columns": lambda v: v1(v, inputs=SPACED),
    "djl rows": lambda v: djl(v, instances=SPACED_ROWS),
    "djl columns": lambda v: djl(v, inputs=SPACED),
}


@pytest.mark.parametrize("way", WAYS_TO_NAME)
def test_input_that_is_spelled_with_a_space_keeps_its_value(way):
    inputs = [tensor(name, "FP64", nullable=True) for name in ("floor_area", "rooms")]
    parsed = parse_config({"signature": {"inputs": inputs}})
    version = Version("uid", "m", 1, parsed, InspectionResult(parsed.signature))
    assert WAYS_TO_NAME[way](version).rows() == [
        {"floor_area": 40, "rooms": 1},
        {"floor_area": 55, "rooms": 2},
    ]
