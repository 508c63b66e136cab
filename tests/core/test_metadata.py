import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from batchline.core.errors import BadRequest
from batchline.core.metadata import parse_metric, parse_param, plain_metadata, write_value


def pipeline():
    columns = make_column_transformer(
        (OneHotEncoder(categories=[np.array(["a", "é"])]), ["kind"]),
        (SimpleImputer(), ["age"]),
        (FunctionTransformer(np.log1p), ["price"]),
    )
    forest = RandomForestClassifier(
        np.int64(7), class_weight={0: 1, 1: 2.5}, random_state=np.random.RandomState(0)
    )
    return make_pipeline(columns, forest)


def test_a_pipelines_params_become_json_that_is_the_same_for_an_equal_pipeline():
    first, second = pipeline(), pipeline()
    params = plain_metadata(params=first.get_params())["params"]
    assert params.keys() == first.get_params().keys()
    assert json.loads(json.dumps(params, allow_nan=False)) == params
    assert params == plain_metadata(params=second.get_params())["params"]
    last = {name.rpartition("__")[2]: value for name, value in params.items()}
    expected = {
        "n_estimators": 7,
        "max_depth": None,
        "bootstrap": True,
        "class_weight": {"0": 1, "1": 2.5},
        "missing_values": "nan",
        "dtype": "float64",
        "func": "log1p",
        "categories": [["a", "é"]],
        "simpleimputer": "SimpleImputer()",
    }
    assert {name: last[name] for name in expected} == expected


def test_metrics_are_plain_numbers_whatever_made_them():
    given = {"a": np.float32(0.5), "b": np.int64(3), "c": np.array(0.25), "d": Decimal("0.5")}
    assert json.dumps(plain_metadata(metrics=given)["metrics"]) == (
        '{"a": 0.5, "b": 3, "c": 0.25, "d": 0.5}'
    )
    assert plain_metadata(metrics=pd.Series({"auc": 0.9}))["metrics"] == {"auc": 0.9}


@pytest.mark.parametrize(
    "value", [np.nan, np.float32("inf"), "0.9", True, np.True_, [0.9], np.ones(5), 1j, 10**400]
)
def test_a_metric_that_is_not_one_finite_number_is_refused_by_name(value):
    with pytest.raises(BadRequest, match=r"^metrics\.auc: expected"):
        plain_metadata(metrics={"auc": value})


@pytest.mark.parametrize(
    "value", [6, 0.1, None, True, "gini", "6", "null", "", " a", "a=b", "a\nb", "é", [1, "a"], {}]
)
def test_a_written_param_reads_back_with_its_type(value):
    name, read = parse_param(f"p={write_value(value)}")
    assert (name, read, type(read)) == ("p", value, type(value))


def test_a_metrics_name_may_hold_an_equals_sign():
    assert parse_metric("recall@k=5 = .5") == ("recall@k=5", 0.5)
