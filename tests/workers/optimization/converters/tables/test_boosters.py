"""A converted booster gives what its library gives, on real tables."""

from importlib import import_module

import numpy as np
import pandas
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from batchline.core.data.checks import check_rows
from batchline.core.data.items import Block
from tests.support import real_tables, table_models
from tests.workers.optimization.converters.tables.converting import converted
from tests.workers.runtimes.frames import categorical, pickled
from workers.optimization.converters.tables import converter
from workers.optimization.interface import Unfit
from workers.runtimes.contributions import EXPLAINED

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
# XGBoost computes in FP32, and its own `exp` differs from numpy's in the last bit.
TOLERANCES = {"xgboost": 1e-6, "lightgbm": 1e-14, "catboost": 1e-12}
SETTINGS = {
    "xgboost": {"n_estimators": 12, "n_jobs": 1},
    "lightgbm": {"n_estimators": 12, "n_jobs": 1, "min_data_per_group": 5, "verbose": -1},
    "catboost": {"iterations": 12, "thread_count": 1, "verbose": 0, "allow_writing_files": False},
}
PREFIXES = {"xgboost": "XGB", "lightgbm": "LGBM", "catboost": "CatBoost"}


def booster(library, kind="Classifier", **settings):
    return getattr(import_module(library), PREFIXES[library] + kind)(**SETTINGS[library] | settings)


def own_file(model, folder):
    suffix = {"xgboost": "ubj", "lightgbm": "lgb", "catboost": "cbm"}[library_of(model)]
    getattr(model, "booster_", model).save_model(str(folder / f"model.{suffix}"))


def library_of(model):
    return type(model).__module__.partition(".")[0]


@pytest.fixture(scope="module")
def penguins():
    frame = real_tables.penguins()
    return frame.drop(columns="species"), pandas.factorize(frame["species"])[0]


@pytest.mark.small
@pytest.mark.parametrize("library", SETTINGS)
def test_a_classifier_in_its_own_file(library, penguins, tmp_path):
    frame, species = penguins
    frame = frame.select_dtypes("number") if library == "catboost" else categorical(frame)
    model = booster(library, **({"enable_categorical": True} if library == "xgboost" else {}))
    pair, rows = converted(model.fit(frame, species), frame, tmp_path, save=own_file)
    pair.assert_exact([*rows, rows[0] | {"island": "Atlantis"}], TOLERANCES[library])

    (block,) = check_rows(pair.original.version.signature, rows[:1]).blocks
    asked = [Block(block.indexes, block.tensors, EXPLAINED)]
    own, got = (each.run(asked).rows()[0] for each in (pair.original.executor, pair.converted))
    np.testing.assert_array_equal(got["contributions"], own["contributions"])


@pytest.mark.parametrize("save", [pickled, own_file])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_many_categories_with_integers_and_booleans(library, save, tmp_path):
    table, late = real_tables.flights(1500)
    table = categorical(table[["departure delay", "distance", "weekend", "carrier", "maker"]])
    model = booster(library, **({"enable_categorical": True} if library == "xgboost" else {}))
    pair, rows = converted(model.fit(table, late), table, tmp_path, save=save)
    assert pair.converted.runtime.conversion.estimator.coded
    pair.assert_exact([*rows, rows[0] | {"maker": "??"}], TOLERANCES[library])


@pytest.mark.parametrize(
    ("library", "kind", "settings", "target"),
    [
        ("xgboost", "Regressor", {}, lambda y: np.c_[y, y * y + 0.1]),
        ("xgboost", "Regressor", {"booster": "dart", "rate_drop": 0.3}, lambda y: y),
        ("xgboost", "Regressor", {"objective": "count:poisson"}, lambda y: y),
        ("xgboost", "Regressor", {"missing": 2008}, lambda y: y),
        ("xgboost", "Classifier", {"objective": "multi:softmax"}, lambda y: y),
        ("lightgbm", "Regressor", {"objective": "tweedie"}, lambda y: y),
        ("lightgbm", "Classifier", {"sigmoid": 0.7}, lambda y: np.where(y, "other", "Adelie")),
        ("lightgbm", "Regressor", {"boosting_type": "rf", "colsample_bytree": 0.5}, lambda y: y),
        ("catboost", "Classifier", {"nan_mode": "Max"}, lambda y: y == 1),
        ("catboost", "Regressor", {"loss_function": "MultiRMSE"}, lambda y: np.c_[y, y * 1e9]),
    ],
)
def test_other_objectives_and_settings(library, kind, settings, target, penguins, tmp_path):
    frame = penguins[0].select_dtypes("number")
    fitting = frame.fillna(2008) if "missing" in settings else frame
    model = booster(library, kind, **settings).fit(fitting, target(penguins[1]))
    save = own_file if library == "catboost" else pickled
    pair, rows = converted(model, frame, tmp_path, save=save)
    assert not pair.stays()
    pair.assert_exact(rows, TOLERANCES[library])


@pytest.mark.parametrize(
    ("library", "save"),
    [("xgboost", pickled), ("lightgbm", pickled), *((library, own_file) for library in SETTINGS)],
)
def test_it_stops_at_the_best_round(library, save, penguins, tmp_path):
    frame, species = penguins[0].select_dtypes("number"), penguins[1]
    stopping = {"early_stopping_rounds": 2, "learning_rate": 0.9}
    # With wrong labels to judge by, the first rounds are the best.
    model = booster(library, **stopping).fit(frame, species, eval_set=[(frame, species[::-1])])
    pair, rows = converted(model, frame, tmp_path, save=save)
    assert pair.converted.runtime.conversion.estimator.trees < 12
    pair.assert_exact(rows, TOLERANCES[library])


@pytest.mark.parametrize("library", SETTINGS)
def test_the_last_step_of_a_pipeline_that_gives_a_sparse_matrix(library, tmp_path):
    """XGBoost takes a zero that such a matrix leaves out for a gap, and the others do not."""
    table, late = real_tables.flights(1000)
    table = table[["carrier", "maker", "haul", "distance", "air time", "weekend"]]
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["carrier", "maker"]),
        (OrdinalEncoder(), ["haul"]),
        (StandardScaler(), ["distance", "air time"]),
        remainder="passthrough",
    )
    model = make_pipeline(columns, booster(library)).fit(table, late)
    assert columns.sparse_output_
    pair, rows = converted(model, table, tmp_path)
    assert not pair.stays()
    pair.assert_exact([*rows, rows[0] | {"maker": "??"}], TOLERANCES[library])


def test_xgboost_tells_a_zero_that_a_sparse_matrix_stores_from_a_gap(tmp_path):
    frame = pandas.DataFrame({"a": [0, 1, 2, np.nan] * 25, "kind": list("abcdefghij") * 10})
    columns = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    model = make_pipeline(columns, SimpleImputer(strategy="constant"), booster("xgboost"))
    pair, rows = converted(model.fit(frame, frame["a"].isna()), frame, tmp_path)
    assert pair.stays() == ["SimpleImputer"]
    pair.assert_same(rows, TOLERANCES["xgboost"])


def test_xgboost_reads_the_zeros_of_a_dict_vectorizer(tmp_path):
    frame = pandas.DataFrame({"a": [0.0, 1, 2, 3] * 25})
    model = make_pipeline(DictVectorizer(), booster("xgboost"))
    pair, _ = converted(model.fit(frame.to_dict("records"), frame["a"] > 0), frame[1:4], tmp_path)
    ((own, got),) = pair.results([{"a": 0}])
    assert (pair.stays(), own["label"], got["label"]) == (["DictVectorizer"], 0, 0)


@pytest.mark.parametrize("table", ["penguins", "flights"])
def test_a_forests_pipeline_on_a_real_table(table, penguins, tmp_path):
    frame, labels = penguins if table == "penguins" else real_tables.flights(1500)
    fitted = table_models.fitted("scikit-learn", frame, labels)
    pair, rows = converted(fitted.model, frame, tmp_path)
    assert pair.runtime == "onnx-table"
    pair.assert_exact(rows, tolerance=0)


def test_catboost_with_categories_stays(penguins, tmp_path):
    frame = penguins[0].drop(columns="sex")
    model = booster("catboost", cat_features=["island"]).fit(frame, penguins[1])
    with pytest.raises(Unfit, match="no categories or text"):
        converted(model, frame, tmp_path, save=own_file)


def test_the_library_runs_the_batches_on_which_it_is_faster(penguins, tmp_path, monkeypatch):
    frame = penguins[0].select_dtypes("number")
    pair, rows = converted(booster("lightgbm").fit(frame, penguins[1]), frame, tmp_path)
    runtime = pair.converted.runtime
    # The seconds of the conversion and of the library, for 64 and 256 rows.
    monkeypatch.setattr(converter, "_seconds", lambda _, left=[2, 3, 5, 4]: left.pop(0))
    runtime.conversion.most_rows = converter._most_rows(pair.original, runtime.conversion)
    sizes, library = [], runtime.predict_in_library
    runtime.predict_in_library = lambda inputs: sizes.append(len(inputs["year"])) or library(inputs)
    for count in (1, 64, 65):
        pair.results(rows[:count])
    assert sizes == [65]
