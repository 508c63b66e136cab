"""Both clients against a real server."""

import asyncio
import io
import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import batchline
from tests.support import models
from tests.support.generation import repeated
from tests.support.models import tensor

ROOT = Path(__file__).parents[2]
X = np.arange(12, dtype=np.float32).reshape(3, 4)
LARGE = 2**53 + 1


@pytest.fixture(scope="module")
def echo(manager, tmp_path_factory):
    inputs = [
        tensor("n", "INT64"),
        tensor("text", "STRING", default="none"),
        tensor("blob", "BYTES", default={"b64": ""}),
        tensor("values", "FP64", [-1], default=[0]),
    ]
    outputs = [tensor(f"{spec['name']}_out", spec["datatype"], spec["shape"]) for spec in inputs]
    predict = """
    if (inputs["n"] == 15).any():
        raise ValueError("not 15")
    time.sleep(0.5 * (inputs["n"] == 16).any())
    return {f"{name}_out": value for name, value in inputs.items()}
    """
    source = models.python_model(tmp_path_factory.mktemp("echo"), predict)
    config = {"signature": {"inputs": inputs, "outputs": outputs}}
    return manager.register("client-echo", source, config=config, trust_code=True)


def outcomes(results, name="n_out"):
    return [result[name] if result.ok else result.error.code for result in results]


def test_a_path_or_an_open_file_is_sent_as_its_bytes(client, echo, tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(b"RIFF\n\xff\0")
    with path.open("rb") as file:
        results = client.predict(echo, [{"n": 1, "blob": path}, {"n": 2, "blob": file}])
    assert outcomes(results, "blob_out") == [b"RIFF\n\xff\0"] * 2


@pytest.mark.parametrize(
    "inputs",
    [
        X,
        X.astype(">f8"),
        np.asfortranarray(X),
        X.tolist(),
        list(X),
        {"x": X},
        {"x": X.tolist()},
        {"x": list(X)},
        [{"x": X[0]}, {"x": X[1].tolist()}, {"inputs": {"x": X[2].astype(np.uint8)}}],
        pd.DataFrame(X),
        pd.DataFrame(X, index=[9, 4, 7]).astype({0: "int64", 1: "Int32"}),
        pd.DataFrame({"x": list(X)}),
    ],
)
def test_every_form_of_the_same_items_gives_the_same_results(manager, linear, inputs):
    results = manager.predict(linear, inputs)
    assert (results.model, results.version, results.errors) == ("client-linear", 1, {})
    assert [result.id for result in results] == ["0", "1", "2"]
    assert results.stack("y").dtype == np.float32
    np.testing.assert_array_equal(results.stack("y"), models.linear(X))


@pytest.mark.parametrize(
    "inputs", [X[1], {"x": X[1]}, {"x": [4, 5, 6, 7]}, {"inputs": {"x": X[1]}}]
)
def test_the_signatures_rank_is_one_item(manager, linear, inputs):
    [result] = manager.predict(linear, inputs)
    np.testing.assert_array_equal(result["y"], models.linear(X[1]))
    assert result["y"].flags.writeable


def test_text_bytes_ragged_items_and_large_integers_come_back_exact(client, echo):
    items = [
        {"n": LARGE, "text": "007\0 é\u2028", "blob": b"\xff\0", "values": [1, np.nan, -np.inf]},
        {"n": np.int64(-LARGE), "values": np.array([0.1])},
        {"n": np.float32(2), "values": np.array([0.1], np.float32)},
        {"inputs": {"n": np.uint64(LARGE), "values": np.empty(0)}, "id": "last"},
    ]
    for results in client.predict(echo, items), client.wait(client.submit(echo, items)):
        assert [int(n) for n in outcomes(results)] == [LARGE, -LARGE, 2, LARGE]
        assert results.stack("text_out").tolist() == ["007\0 é\u2028", "none", "none", "none"]
        assert results.stack("blob_out").tolist() == [b"\xff\0", b"", b"", b""]
        np.testing.assert_equal(
            outcomes(results, "values_out"), [[1, np.nan, -np.inf], [0.1], [np.float32(0.1)], []]
        )
        assert results[-1].id == "last"


@pytest.mark.parametrize("binary", [True, False])
def test_a_bad_item_is_a_result_that_can_be_inspected_or_raised(connect, stack, echo, binary):
    client = connect(stack.url, stack.key, binary=binary)
    bad = ["oops", 2**70, np.float64(1.5), np.uint64(2**63), True, np.ones(2), None, [[1], []]]
    results = client.predict(echo, [{"n": n} for n in (1, *bad, 15, np.int8(3))])
    assert outcomes(results) == [1, *["invalid_input"] * len(bad), "model_error", 3]
    assert list(results.errors) == list(range(1, len(bad) + 2))
    with pytest.raises(batchline.ModelError, match="not 15"):
        results[-2]["n_out"]
    with pytest.raises(batchline.InvalidInput, match=r"^items\[1\]\.n: expected INT64"):
        results.stack("n_out")
    assert outcomes(client.predict(echo, {"n": 15})) == ["model_error"]
    with pytest.raises(batchline.InvalidInput, match=r"^items\[0\]\.m: unknown"):
        client.submit(echo, {"m": np.int8(1)})


@pytest.mark.parametrize("binary", [True, False])
def test_a_dataframes_columns_keep_their_types_and_their_gaps(stack, echo, binary):
    table = pd.DataFrame(
        {"text": ["007", None, "c"], "n": pd.array([LARGE, 2, None], dtype="Int64")}
    )
    with batchline.Client(stack.url, stack.key, binary=binary) as client:
        results = client.predict(echo, table)
    assert outcomes(results) == [LARGE, 2, "invalid_input"]
    assert outcomes(results[:2], "text_out") == ["007", "none"]


def test_a_dataframes_columns_fill_a_vector_by_name_or_in_a_stated_order(manager, linear, tmp_path):
    names, expected = ["sl", "sw", "pl", "pw"], models.linear(X).tolist()
    table = pd.DataFrame(X, columns=names).sort_index(axis=1).assign(kind="rose")
    with pytest.raises(batchline.BadRequest, match=r"columns=\['pl', 'pw', 'sl', 'sw'\]"):
        manager.predict(linear, table)
    assert manager.predict(linear, table, columns=names).stack("y").tolist() == expected
    stored = manager.submit(linear, table, columns=pd.Index(names))
    assert manager.wait(stored).stack("y").tolist() == expected
    mapped = manager.map(linear, table, columns=iter(names), items_per_request=2)
    assert [result["y"].tolist() for result in mapped] == expected
    with pytest.raises(batchline.BadRequest, match="only for a DataFrame"):
        manager.predict(linear, X, columns=names)

    table.to_csv(path := tmp_path / "rows.csv")
    job = manager.jobs.create(linear, path, columns=pd.Index(names))
    manager.jobs.download(manager.jobs.wait(job["id"])["id"], output := io.BytesIO())
    assert [json.loads(line)["outputs"]["y"] for line in output.getvalue().splitlines()] == expected

    signature = {"inputs": [tensor("x", "FP32", [4], columns=names)]}
    signature["outputs"] = [tensor("y", "FP32", [3])]
    source = models.linear_onnx(tmp_path)
    named = manager.register("client-named", source, config={"signature": signature})
    assert manager.predict(named, table).stack("y").tolist() == expected


def test_a_column_with_a_gap_keeps_its_place_in_the_vector(manager, linear):
    table = pd.DataFrame(X).astype({2: "Int64"})
    table.loc[1, 2] = None
    first, second, _ = manager.predict(linear, table)
    assert first["y"].tolist() == models.linear(X[0]).tolist()
    assert "null" in str(second.error)


def test_a_gap_that_pandas_left_does_not_become_text(manager, echo):
    assert outcomes(manager.predict(echo, {"n": 1, "text": np.nan})) == ["invalid_input"]
    results = manager.predict(echo, {"n": [1, 2], "text": ["a", np.nan]})
    assert outcomes(results, "text_out") == ["a", "none"]


def test_an_error_of_the_whole_request_is_raised_as_the_servers_class(client, connect, stack, echo):
    with pytest.raises(batchline.NotFound):
        client.predict("nothing", {"n": 1})
    with pytest.raises(batchline.BadRequest, match="no items"):
        client.predict(echo, [])
    with pytest.raises(batchline.BadRequest, match="missing column: n; the table has m, label"):
        client.predict(echo, pd.DataFrame({"m": [1], "label": ["a"]}))
    with pytest.raises(batchline.BadRequest, match="2 in n, 1 in text"):
        client.predict(echo, {"n": [1, 2], "text": ["a"]})
    with pytest.raises(batchline.Forbidden, match="BATCHLINE_CALLBACK_URLS"):
        client.submit(echo, {"n": 1}, callback_url=stack.url)
    with pytest.raises(batchline.Forbidden):
        client.roll_back("client-echo", "live")
    with pytest.raises(batchline.Unauthenticated):
        connect(stack.url, "wrong").predict(echo, {"n": 1})


def test_a_stored_request_can_be_polled_cancelled_and_repeated(client, echo, request):
    key = request.node.name
    request_id = client.submit(echo, {"n": 16}, idempotency_key=key, timeout_ms=1)
    assert client.submit(echo, {"n": 16}, idempotency_key=key, timeout_ms=1) == request_id
    assert outcomes(client.wait(request_id)) == ["deadline_exceeded"]
    assert outcomes(client.poll(request_id)) == outcomes(client.cancel(request_id))
    with pytest.raises(batchline.Conflict):
        client.submit(echo, {"n": 2}, idempotency_key=key)


def test_map_keeps_the_order_and_reads_only_as_far_as_it_must(client, echo):
    numbers, ended = itertools.count(20), []

    def endless():
        item = {}
        for item["n"] in numbers:
            yield {"n": "oops"} if item["n"] == 25 else item

    mapped = client.map(echo, endless(), items_per_request=4, concurrency=3, progress=ended.append)
    results = list(itertools.islice(mapped, 40))
    mapped.close()
    assert outcomes(results) == [n if n != 25 else "invalid_input" for n in range(20, 60)]
    assert [result.id for result in results] == [str(at) for at in range(40)]
    assert ended == [4] * 10
    assert next(numbers) == 20 + 40 + 2 * 4


def test_map_lets_an_id_come_twice(manager, linear):
    inputs = {"x": [1, 2, 3, 4]}
    results = list(manager.map(linear, [{"id": "1", "inputs": inputs}, inputs]))
    assert [(result.id, result.ok) for result in results] == [("1", True), ("1", True)]


def test_map_takes_a_table_and_halves_what_is_too_large(manager, linear, capsys):
    rows = np.arange(4 * 10_001, dtype=np.float32).reshape(-1, 4)
    results = list(manager.map(linear, pd.DataFrame(rows), items_per_request=10**5, progress=True))
    np.testing.assert_allclose([result["y"] for result in results], models.linear(rows), rtol=1e-5)
    assert results[-1].id == "10000"
    assert "10001/10001" in capsys.readouterr().err


def test_the_async_map_takes_an_async_iterable_and_the_plain_client_works_in_a_loop(stack, linear):
    async def rows():
        for row in X:
            yield row

    async def both():
        async with batchline.AsyncClient(stack.url, stack.key) as client:
            first = [r["y"] async for r in client.map(linear, rows(), items_per_request=2)]
        with batchline.Client(stack.url, stack.key) as client:
            return first, [r["y"] for r in client.map(linear, X, items_per_request=2)]

    np.testing.assert_array_equal(asyncio.run(both()), [models.linear(X)] * 2)


def test_a_stream_gives_each_items_tokens_and_then_raises_a_failed_ones_error(client, writer):
    tokens, items = [], [{"prompt": "a\u2028b"}, {"prompt": ""}]
    with pytest.raises(batchline.InvalidInput, match=r"items\[1\]\.prompt"):
        tokens.extend(client.stream(writer, items, parameters={"max_new_tokens": 10}))
    assert "".join(token.text for token in tokens) == repeated("a\u2028b", 10)
    assert {token.id for token in tokens} == {"0"}
    assert tokens[-1].finish_reason == "length"
    with pytest.raises(batchline.NotFound):
        next(client.stream("nothing", {"prompt": "a"}))


def test_the_async_client_registers_and_says_why_a_version_failed(stack, tmp_path):
    async def register():
        async with batchline.AsyncClient(stack.url, stack.manage_key) as client:
            wrong = {"examples": [{"inputs": {"x": 1}, "outputs": {"y": 3}}]}
            await client.register("client-failed", models.scale_onnx(tmp_path), config=wrong)

    with pytest.raises(batchline.BatchlineError, match="client-failed@1 failed"):
        asyncio.run(register())


def test_a_job_goes_from_its_upload_to_its_deletion(client, linear, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"x": [0, 1, 2, 3]}\n{"x": "oops"}\n')
    job_id = client.jobs.create(linear, tmp_path / "rows.jsonl", outputs=["y"], parameters={})["id"]
    assert client.jobs.wait(job_id)["error_counts"] == {"invalid_input": 1}
    assert client.jobs.get(job_id) in client.jobs.list()
    client.jobs.download(job_id, output := io.BytesIO())
    first = json.loads(output.getvalue().splitlines()[0])
    assert first["outputs"]["y"] == models.linear(X[0]).tolist()
    assert client.jobs.retry(job_id)["id"] == job_id
    assert client.jobs.wait(job_id)["errors"] == 1
    client.jobs.delete(job_id)
    with pytest.raises(batchline.NotFound, match="job"):
        client.jobs.cancel(job_id)


def test_the_examples_in_the_docs_run(stack, manager, writer, tmp_path, monkeypatch, capsys):
    demo = shutil.copytree(ROOT / "batchline" / "demo", tmp_path / "batchline" / "demo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHLINE_URL", stack.url)
    monkeypatch.setenv("BATCHLINE_API_KEY", stack.manage_key)
    manager.register("iris-demo", demo / "model", config=demo / "config.yaml")
    page = (ROOT / "docs" / "howto" / "python-client.md").read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    printed = capsys.readouterr().out
    assert re.search(r"print\(error\)  # (.*)", page)[1] in printed
    assert repeated("Once", 20) in printed
    assert pd.read_parquet("scores.parquet")["label"].tolist() == ["setosa", "virginica"]
    versions = [manager.predict(f"iris-demo@{a}", X).version for a in ("live", "staging")]
    assert versions == [1, 2]
