"""Drift from end to end: a real model, real traffic, the commands and the client."""

import json
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from batchline import Client
from batchline.core.errors import BadRequest, BatchlineError


def customers(seed, older=0):
    rng = np.random.default_rng(seed)
    columns = {"age": rng.normal(40 + older, 10, 600), "plan": rng.choice(["a", "b"], 600)}
    return pd.DataFrame(columns | {"calls": rng.poisson(3, 600)})


def drifted(report):
    return [column["name"] for column in report["columns"] if column["drifted"]]


def test_traffic_is_compared_with_the_example_and_then_with_a_file(stack, tmp_path):
    train, encode = customers(0), (OneHotEncoder(), ["plan"])
    model = make_pipeline(
        make_column_transformer(encode, remainder="passthrough"), LogisticRegression()
    ).fit(train, np.where(train["age"] > 42, "stays", "leaves"))
    with Client(stack.url, stack.manage_key) as client:
        client.register("drifter", model, example=train, config={"log": {"percent": 100}})
        assert client.drift("drifter")["status"] == "too_few_rows"
        client.predict("drifter", customers(1, older=10)).raise_for_errors()
        stack.up.wait_until(lambda: client.drift("drifter")["rows"] == 600, "the rows are logged")
        assert drifted(client.drift("drifter")) == ["age"]
        assert client.drift("drifter", until=datetime(2020, 1, 1))["rows"] == 0

        file = tmp_path / "test.csv"
        text = customers(2).to_csv(index=False, sep=";", decimal=",") + "old;a;1\n"
        file.write_text(text, encoding="utf-8-sig")
        kept = json.loads(stack.cli("reference", "set", "drifter", file, "--json").stdout)
        assert (kept["source"], kept["rows"], kept["failed_rows"]) == ("file", 601, 1)
        report = json.loads(stack.cli("drift", "drifter", "--json").stdout)
        outputs = ["label", "probabilities[leaves]", "probabilities[stays]"]
        assert (drifted(report), report["notes"]) == (["age", *outputs], [])

        file.write_text("age,plan,calls\nold,a,1\n")
        with pytest.raises(BatchlineError, match="1 of its 1 rows failed; row 1: age"):
            client.set_reference("drifter", file)
        assert client.reference("drifter")["rows"] == 601
        client.set_reference("drifter", customers(3, older=10))
        assert client.drift("drifter")["status"] == "stable"

        client.remove_reference("drifter")
        with pytest.raises(BadRequest, match="no column 'agee'; it has age, plan, calls"):
            client.ignore_drift("drifter", ["agee"])

        def announced():
            return "drift" in [p["kind"] for p in client.traffic()["problems"]]

        stack.up.wait_until(announced, "the home page has it")
        assert client.ignore_drift("drifter", ["age"])["source"] == "example"
        assert (client.drift("drifter")["status"], announced()) == ("stable", False)
        client.delete_model("drifter")
