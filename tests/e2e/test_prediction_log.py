"""Real traffic reaches the prediction log once, under the ids that its callers got."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pandas as pd
import pytest

import batchline
from batchline.codecs.oip.schema import SCHEMA
from batchline.store.results.stored_requests import take_for_log
from tests.support import generation, seaweed
from tests.support.models import scale_onnx, write_files
from tests.support.probe import finished
from tests.support.processes import free_port, wait_until
from tests.support.real_tables import penguins
from tests.support.wire import v2_grpc

LOG = {"log": {"percent": 100, "keep_days": 30}}
_KEY = """from registry.auth.keys import create_key
print(create_key("log", scope="manage", may_read_log=True)[1])"""


def reader_of(stack):
    return batchline.Client(stack.url, stack.python(_KEY).strip())


@pytest.fixture(scope="module")
def site(make_module_stack):
    stack, port = make_module_stack(start=False, BATCHLINE_ALLOW_CODE=1), free_port()
    stack.start_redis()
    stack.migrate()
    stack.start_worker()
    stack.start_web("--grpc-port", port)
    stack.wait_ready()
    with reader_of(stack) as client:

        def add(name, factor=2, config=LOG):
            return stack.register(name, scale_onnx(stack.folder / name, factor), config)

        def rows(name, count, **options):
            wait_until(lambda: sum(each["rows"] for each in client.log_status(name)) >= count)
            return pd.read_parquet(client.export_log(name, stack.folder / "log.parquet", **options))

        yield SimpleNamespace(stack=stack, client=client, add=add, rows=rows, grpc=port)


def items(**values):
    return {"items": [{"id": id, "inputs": {"x": x}} for id, x in values.items()]}


def v2(x, **fields):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [x]}], **fields}


def test_every_protocol_logs_each_item_once_under_the_id_in_its_reply(site):
    http, sent = site.stack.http, {}
    site.add("all")

    def post(x):
        path, body = [
            ("/api/v1/models/all/predict", items(own=x)),
            ("/v2/models/all/infer", v2(x, id=f"mine-{x}")),
            ("/v1/models/all:predict", {"instances": [x]}),
            ("/api/v1/models/all/requests", items(own=x)),
        ][x // 24]
        reply = http.post(path, json=body).raise_for_status()
        sent[reply.headers["x-request-id"]] = x
        assert "api" not in path or reply.json()["id"] == reply.headers["x-request-id"]

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(post, range(96)))
    with grpc.insecure_channel(f"127.0.0.1:{site.grpc}") as channel:
        route, key = (
            "/inference.GRPCInferenceService/Model",
            [("authorization", f"Bearer {site.stack.key}")],
        )
        request = v2_grpc({"x": np.float32([200])}, model_name="all").SerializeToString()
        _, call = channel.unary_unary(f"{route}Infer").with_call(request, metadata=key)
        sent[dict(call.trailing_metadata())["x-request-id"]] = 200
        for data in channel.stream_stream(f"{route}StreamInfer")(iter([request] * 2), metadata=key):
            response = SCHEMA.ModelStreamInferResponse.FromString(data).infer_response
            sent[response.parameters["request_id"].string_param] = 200
        with pytest.raises(grpc.RpcError) as refused:
            channel.unary_unary(f"{route}Infer")(request)
        assert len(dict(refused.value.trailing_metadata())["x-request-id"]) == 32
    assert len(http.post("/v2/models/none/infer", json={}).headers["x-request-id"]) == 32

    table = site.rows("all", 99)
    assert len(table) == 99
    assert dict(zip(table["request_id"], table["x"], strict=True)) == sent
    assert (table["y"] == 2 * table["x"]).all()
    assert table["source"].value_counts().to_dict() == {"live": 75, "stored": 24}
    assert set(table["key"]) == {site.stack.key.split("_")[1]}
    assert [item["inputs"] for item in site.client.lookup("mine-30")["logged"]] == [{"x": 30}]


def test_steps_and_shadows_are_found_by_the_id_that_the_caller_got(site):
    http, client = site.stack.http, site.client
    site.add("step")
    site.add("step", 3)
    manifest = "kind: Pipeline\nspec: {steps: [{name: step}], output: {steps: [step]}}"
    source = write_files(site.stack.folder / "chain", {"pipeline.yaml": manifest})
    site.stack.register("chain", source, LOG)
    client.set_challenger("step", "live", "shadow", 2, percent=100)
    body = items(good=1, bad="no")
    live, stored, copied = (
        http.post(f"/api/v1/models/{route}", json=body).json()["id"]
        for route in ("chain/predict", "chain/requests", "step/predict")
    )
    site.rows("chain", 4)
    site.rows("step", 5)

    def logged(id):
        found = client.lookup(id)["logged"]
        return [
            (i["model"], i["source"], i["id"], i["error_code"] or i["outputs"]["y"]) for i in found
        ]

    for id, name, source, last in (
        (live, "chain", "live", ("step", "step", "good", 2)),
        (stored, "chain", "stored", ("step", "step", "good", 2)),
        (copied, "step", "live", ("step", "shadow", "good", 3)),
    ):
        assert logged(id) == [
            (name, source, "good", 2),
            (name, source, "bad", "invalid_input"),
            last,
        ]
    with site.stack.redis_client() as redis:
        # As for a process that claims the same items after another has died.
        assert take_for_log(redis, stored, [0]) == "taken"
    assert client.delete_from_log("chain", [live]) == 3
    assert client.delete_from_log("chain", "good") == 2
    assert len(logged(copied)) == 3


def test_an_exclusion_reaches_an_inner_pipelines_steps_and_a_shadows_comparison(site):
    client, private = site.client, {"log": {"exclude": ["x"]}}

    def pipeline(name, step, config):
        spec = f"{{steps: [{{name: {step}}}], output: {{steps: [{step}]}}}}"
        manifest = f"kind: Pipeline\nspec: {spec}"
        source = write_files(site.stack.folder / name, {"pipeline.yaml": manifest})
        client.register(name, source, config=config)

    client.register("leaf", scale_onnx(site.stack.folder / "leaf"), config=LOG)
    client.register("leaf", scale_onnx(site.stack.folder / "leaf3", 3), config=private)
    pipeline("inner", "leaf", private)
    pipeline("outer", "inner", {})
    client.set_challenger("leaf", "live", "shadow", 2, percent=100, keep_inputs_hours=1)
    site.stack.predict("leaf", {"x": 1})
    site.stack.predict("outer", {"x": 7})
    step = site.rows("leaf", 3, source="step", version=1)
    assert (list(step["y"]), list(step["x"].isna())) == ([14], [True])
    key = {"Authorization": f"Bearer {site.stack.manage_key}"}
    route = "/api/v1/models/leaf/comparisons/1/2"
    (case,) = wait_until(lambda: site.stack.http.get(route, headers=key).json().get("differing"))
    assert (case["challenger"], case["item"]) == ({"y": "3"}, None)


def test_a_stream_is_logged_whole_under_its_id(site):
    generation.register_letters(site.stack, "letters", **LOG)
    body = {"items": [{"inputs": {"prompt": "ab"}}], "parameters": {"max_new_tokens": 3}}
    reply = site.stack.http.post("/api/v1/models/letters/stream", json=body)
    row = site.rows("letters", 1).iloc[0]
    assert (row["request_id"], row["text"]) == (reply.headers["x-request-id"], "aba")
    assert row["request_id"] in reply.text
    assert "stream" not in row["parameters"]


@pytest.mark.heavy
def test_an_export_of_a_real_table_is_replayed_as_a_job_which_is_not_logged(site, tmp_path):
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OrdinalEncoder

    client, table = site.client, penguins().rename(columns={"island": "source"})
    x, encoder = table.drop(columns="species"), (OrdinalEncoder(), ["source", "sex"])
    model = make_pipeline(
        make_column_transformer(encoder, remainder="passthrough"),
        HistGradientBoostingClassifier(max_iter=5),
    ).fit(x, table["species"])
    client.register("birds", model, example=x, config=LOG)
    client.predict("birds", x)
    logged = site.rows("birds", len(x))
    pd.testing.assert_frame_equal(logged[x.columns], x, check_dtype=False)
    assert list(logged["label"]) == list(model.predict(x))

    def replay(suffix):
        path = client.export_log("birds", tmp_path / f"log.{suffix}")
        job = client.jobs.wait(client.jobs.create("birds", path, format="parquet")["id"])
        client.jobs.download(job["id"], path.with_suffix(f".{suffix}.out"))
        return list(pd.read_parquet(path.with_suffix(f".{suffix}.out"))["label"])

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(replay, ["parquet", "csv", "jsonl"])) == [list(logged["label"])] * 3
    client.predict("birds", x[:1])
    assert len(site.rows("birds", len(x) + 1)) == len(x) + 1


def test_an_edit_holds_at_once_and_a_clean_stop_writes_what_is_left(site):
    stack, http = site.stack, site.stack.http
    site.add("last", config={})
    stack.predict("last", {"x": 1})
    with pytest.raises(batchline.BatchlineError, match="unknown input 'z'"):
        site.client.edit_version("last@1", config={"log": {"exclude": ["z"]}})
    site.client.edit_version("last@1", config={"log": {"exclude": ["x"]}})
    site.client.edit_version("last@1", config={"log": {"keep_days": 2}})
    finished(stack, http.post("/api/v1/models/last/requests", json=items(a=2)).headers["location"])
    failed = stack.predict("last", {"x": 3}, {"x": "Quixote"}).json()["id"]
    wait_until(lambda: site.client.failures("last"))
    assert "Quixote" not in str([site.client.lookup(failed), site.client.failures("last")])
    stack.web.terminate()
    stack.worker.terminate()
    stored = pd.concat(
        pd.read_parquet(stack.home / "artifacts" / path)
        for path in stack.python(
            "from inference.models import LogFile as F\n"
            "for f in F.objects.filter(version__model__name='last'): print(f.path)"
        ).split()
    )
    assert sorted(stored["output.y"].fillna(0)) == [0, 4, 6]
    assert stored["input.x"].isna().all()
    assert stored["error"].isna().all()


@pytest.mark.heavy
@pytest.mark.skipif(not seaweed.find_weed(), reason=seaweed.MISSING)
def test_the_log_works_in_a_bucket(make_stack, tmp_path):
    with seaweed.s3_bucket(tmp_path) as bucket:
        stack = make_stack(BATCHLINE_STORAGE_URL=bucket.url)
        stack.register("m", scale_onnx(tmp_path / "m"), LOG)
        id = stack.predict("m", {"x": 1}, {"x": 2}).json()["id"]
        with reader_of(stack) as client:
            wait_until(lambda: client.log_status("m")[0]["rows"] == 2)
            assert [item["outputs"]["y"] for item in client.lookup(id)["logged"]] == [2, 4]
            assert client.delete_from_log("m", "0") == 1
            assert list(pd.read_csv(client.export_log("m", tmp_path / "log.csv"))["y"]) == [4]

            def stored():
                listed = bucket.client.list_objects_v2(Bucket="models").get("Contents", [])
                return [each for each in listed if each["Key"].endswith(".parquet")]

            assert len(stored()) == 1
            client.delete_model("m")
            assert not stored()
