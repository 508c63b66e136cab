"""A cell may be missing on every route, and a column may not."""

import jsonschema
import pytest

from batchline.core.config.version_config import parse_config
from inference.openapi.tensors import inputs_schema
from inference.try_it.form import TryForm
from tests.support.models import python_model, tensor

INPUTS = [
    tensor("mass", "FP64", nullable=True, booleans=True),
    tensor("sex", "STRING", nullable=True),
]
CONFIG = {"signature": {"inputs": INPUTS, "outputs": [tensor("seen", "STRING")]}}
ROWS = [{"mass": None, "sex": "f"}, {"mass": True, "sex": None}, {"mass": 2, "sex": "m"}]
SEEN = ["nan f", "1.0 ?", "2.0 m"]


@pytest.fixture(scope="module")
def ref(stack, tmp_path_factory):
    predict = """
        sexes = inputs.get("sex", ["?"] * len(inputs["mass"]))
        return {"seen": [f"{mass} {sex}" for mass, sex in zip(inputs["mass"], sexes)]}
    """
    folder = python_model(tmp_path_factory.mktemp("cells"), predict)
    return stack.register("cells", folder, CONFIG, trust_code=True).partition("@")[0]


def test_native_route(stack, ref):
    *results, left_out = stack.predict(ref, *ROWS, {"mass": 1}).json()["results"]
    assert [result["outputs"]["seen"] for result in results] == SEEN
    assert (left_out["error"]["code"], left_out["error"]["path"]) == ("invalid_input", "sex")


def test_v1_rows_columns_and_the_bare_nan_of_pandas(stack, ref):
    url = f"/v1/models/{ref}:predict"
    assert stack.http.post(url, json={"instances": ROWS}).json() == {"predictions": SEEN}
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    assert stack.http.post(url, json={"inputs": columns}).json() == {"outputs": SEEN}
    bare = stack.http.post(url, content=b'{"instances": [{"mass": NaN, "sex": NaN}]}')
    assert bare.json() == {"predictions": ["nan ?"]}


def test_v2(stack, ref):
    inputs = [
        {"name": "mass", "datatype": "FP32", "shape": [3, 1], "data": [None, 1, 2]},
        {"name": "sex", "datatype": "BYTES", "shape": [3], "data": ["f", None, "m"]},
    ]
    reply = stack.http.post(f"/v2/models/{ref}/infer", json={"inputs": inputs})
    assert reply.json()["outputs"][0]["data"] == SEEN
    reply = stack.http.post(f"/v2/models/{ref}/infer", json={"inputs": inputs[:1]})
    assert (reply.status_code, "sex" in reply.text) == (400, True)


def test_item_whose_only_cell_is_missing(stack, tmp_path):
    folder = python_model(tmp_path, 'return {"seen": inputs.get("sex", ["?"])}')
    config = {"signature": CONFIG["signature"] | {"inputs": INPUTS[1:]}}
    ref = stack.register("one-cell", folder, config, trust_code=True)
    results = stack.predict(ref, {"sex": None}, {"sex": "f"}, {"sex": None}).json()["results"]
    assert [result["outputs"]["seen"] for result in results] == ["?", "f", "?"]


def test_empty_field_of_the_try_page_is_null():
    form = TryForm(parse_config(CONFIG).signature, None, {"input-0": "", "input-1": ""}, {})
    assert form.read().inputs == {"mass": None, "sex": None}


def test_openapi_schema_takes_what_the_route_takes():
    schema = jsonschema.Draft202012Validator(inputs_schema(parse_config(CONFIG).signature.inputs))
    assert all(map(schema.is_valid, ROWS))
    assert not schema.is_valid({"mass": 1})
