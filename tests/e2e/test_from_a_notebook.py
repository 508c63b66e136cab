"""A model of each library goes from memory to one server, and is called in every way."""

import io
import json
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest

import batchline
from tests.support.real_tables import flights, penguins
from tests.support.table_models import LIBRARIES, fitted

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900), pytest.mark.xdist_group("notebook")]

NOTEBOOK = Path(__file__).parents[2] / "examples" / "from-a-notebook" / "penguins.ipynb"


@pytest.fixture(scope="module")
def client(stack):
    with batchline.Client(stack.url, stack.manage_key) as client:
        yield client


def species():
    table = penguins().sample(frac=1, random_state=0)
    return table.drop(columns="species"), table["species"]


TABLES = {"flights": lambda: flights(1500), "penguins": species}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (library, name),
            id=f"{library}-{name}",
            marks=[pytest.mark.small] if (library, name) == ("LightGBM", "flights") else [],
        )
        for name in TABLES
        for library in LIBRARIES
    ],
)
def served(request, client):
    """A version, its model, and rows of which the model has seen only the first half."""
    library, name = request.param
    table, labels = TABLES[name]()
    if library == "XGBoost":
        labels = labels.astype("category").cat.codes
    made = fitted(library, table, labels, len(table) // 2)
    example = made.table[: len(table) // 2]
    ref = client.register(f"{name}-{library.lower()}", made.model, example=example)
    return ref, made.model, made.table


def records(table):
    """The rows as pandas writes them in JSON, with all their digits."""
    return json.loads(table.to_json(orient="records", date_format="iso", double_precision=15))


def by_client(client, stack, ref, table, folder):
    scores = client.predict(ref, table.assign(unused="x").iloc[:, ::-1]).to_pandas()
    assert scores.index.equals(table.index)
    assert scores["error"].dropna().tolist() == []
    return scores["label"], scores.filter(like="probabilities_")


def by_json(client, stack, ref, table, folder):
    body = {"items": [{"inputs": row} for row in records(table)]}
    url = f"{stack.url}/api/v1/models/{ref}/predict"
    results = httpx.post(url, json=body, headers=stack.manage_headers, timeout=60).json()["results"]
    assert [result["error"] for result in results if "error" in result] == []
    return ([r["outputs"][name] for r in results] for name in ("label", "probabilities"))


def by_v2(client, stack, ref, table, folder):
    name, number = ref.split("@")
    url = f"{stack.url}/v2/models/{name}/versions/{number}"
    rows, inputs = records(table), []
    for spec in httpx.get(url, headers=stack.manage_headers).json()["inputs"]:
        if spec["name"] in table:
            cells = ["NaN" if row[spec["name"]] is None else row[spec["name"]] for row in rows]
            # No tensor of integers holds a gap, so such a column goes as floats.
            gappy = "NaN" in cells and spec["datatype"] != "BYTES"
            datatype = "FP64" if gappy else spec["datatype"]
            inputs.append(
                {"name": spec["name"], "datatype": datatype, "shape": [len(rows)], "data": cells}
            )
    body = {"inputs": inputs}
    reply = httpx.post(f"{url}/infer", json=body, headers=stack.manage_headers, timeout=60)
    assert reply.status_code == 200, reply.text
    outputs = {o["name"]: np.reshape(o["data"], (len(rows), -1)) for o in reply.json()["outputs"]}
    return outputs["label"].ravel(), outputs["probabilities"]


def by_job(client, ref, path):
    job = client.jobs.wait(client.jobs.create(ref, path, format="parquet")["id"])
    assert job["status"] == "done", job
    client.jobs.download(job["id"], output := io.BytesIO())
    scores = pd.read_parquet(output)
    assert scores["error"].dropna().tolist() == []
    return scores["label"], np.stack(scores["probabilities"])


def by_csv(client, stack, ref, table, folder):
    table.to_csv(folder / "rows.csv")
    return by_job(client, ref, folder / "rows.csv")


def by_parquet(client, stack, ref, table, folder):
    table.to_parquet(folder / "rows.parquet")
    return by_job(client, ref, folder / "rows.parquet")


def by_excel(client, stack, ref, table, folder):
    # A workbook holds no zones.
    zoned = {name: table[name].dt.tz_localize(None) for name in table.select_dtypes("datetimetz")}
    table.assign(**zoned).to_excel(folder / "rows.xlsx")
    return by_job(client, ref, folder / "rows.xlsx")


@pytest.mark.parametrize("way", [by_client, by_json, by_v2, by_csv, by_parquet, by_excel])
def test_every_row_equals_the_librarys_own_answer(client, stack, served, way, tmp_path):
    ref, model, table = served
    labels, probabilities = way(client, stack, ref, table, tmp_path)
    assert list(labels) == model.predict(table).ravel().tolist()
    np.testing.assert_allclose(probabilities, model.predict_proba(table), rtol=1e-6, atol=1e-7)


@pytest.mark.small
def test_the_example_notebook_runs(client, stack, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("BATCHLINE_URL", stack.url)
    monkeypatch.setenv("BATCHLINE_API_KEY", stack.manage_key)
    nbclient.execute(nbformat.read(NOTEBOOK, 4), timeout=600)
    assert client.predict("penguins", penguins()).version == 1
    assert client.predict("penguins@2", penguins()).errors == {}
