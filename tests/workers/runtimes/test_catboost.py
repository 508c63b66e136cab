import numpy as np
import pytest

import batchline
from batchline.core.data.checks import check_columns
from batchline.core.errors import InvalidConfig
from tests.support.inspected import loaded
from tests.support.real_tables import flights, penguins
from tests.workers.runtimes.frames import assert_gives, pickled, refusal, rows_of, stored
from tests.workers.runtimes.served import assert_same, version_of

pytestmark = pytest.mark.heavy
catboost = pytest.importorskip("catboost")

QUIET = {"iterations": 10, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
TABLE = penguins()
SPECIES = TABLE.pop("species")
TABLE["sex"] = TABLE["sex"].fillna("NA")
TABLE["heavy"] = TABLE["body_mass_g"] > 4500
TABLE["note"] = "a " + TABLE["sex"] + " bird of " + TABLE["island"]
KINDS = {"cat_features": ["island", "sex", "year", "heavy"], "text_features": ["note"]}
ROWS = TABLE[["bill_length_mm", "body_mass_g"]].to_numpy()
LENGTHS = np.nan_to_num(ROWS[:, 0], nan=40)


def served(model, folder, config=None):
    model.save_model(folder / "model.cbm")
    return loaded(folder, config, trusted=False)


@pytest.mark.small
def test_categories_texts_and_gaps_need_no_config(tmp_path):
    model = catboost.CatBoostClassifier(**KINDS, **QUIET).fit(TABLE, SPECIES)
    version = served(model, tmp_path)
    rows = TABLE.assign(island=TABLE["island"].replace("Dream", "Nowhere"))
    expected = {"label": model.predict(rows)[:, 0], "probabilities": model.predict_proba(rows)}
    assert_gives(version, rows, **expected)
    signature = version.version.signature
    assert signature.outputs[1].classes == ("Adelie", "Chinstrap", "Gentoo")
    columns = {name: rows[name].to_numpy() for name in rows}
    (block,) = check_columns(signature, columns, len(rows)).blocks
    (answered,) = version.executor().run([block]).blocks
    assert_same(answered.tensors["probabilities"], expected["probabilities"])
    # CatBoost itself refuses a missing category, and a fraction for one.
    row = rows_of(TABLE)[0]
    assert str(refusal(version, row | {"sex": None})).startswith("sex: expected STRING")
    assert str(refusal(version, row | {"year": 2007.5})).startswith("year: expected STRING")


@pytest.mark.parametrize("trained_on", [bool, str])
def test_a_csvs_true_is_the_category_that_the_model_was_trained_on(tmp_path, trained_on):
    table = TABLE[["heavy", "year", "bill_depth_mm"]].astype({"heavy": trained_on})
    model = catboost.CatBoostClassifier(cat_features=["heavy", "year"], **QUIET).fit(table, SPECIES)
    as_in_a_csv = table.astype({"heavy": str, "year": str})
    assert_gives(served(model, tmp_path), as_in_a_csv, probabilities=model.predict_proba(table))


def test_columns_have_the_dtypes_that_the_signature_declares(tmp_path):
    table, late = flights(400)
    table = table[["departure delay", "weekend", "aéroport", "month", "air time"]]
    table = table.astype({"departure delay": float})
    model = catboost.CatBoostClassifier(cat_features=["aéroport", "month"], **QUIET)
    model.fit(table, late.astype(bool)).set_probability_threshold(0.2)
    inputs = [
        {"name": "departure delay", "datatype": "INT64", "shape": [], "dtype": "Int64"},
        {"name": "weekend", "datatype": "BOOL", "shape": []},
        {"name": "aéroport", "datatype": "STRING", "shape": [], "dtype": "category"},
        {"name": "month", "datatype": "INT64", "shape": [], "categories": [*range(1, 13)]},
        {"name": "air time", "datatype": "FP64", "shape": []},
    ]
    version = served(model, tmp_path, {"signature": {"inputs": inputs}})
    assert table["departure delay"].hasnans
    assert_gives(
        version, table, label=model.predict(table), probabilities=model.predict_proba(table)
    )


@pytest.mark.parametrize(
    ("kind", "loss", "target"),
    [
        ("Regressor", "Poisson", LENGTHS),
        ("Regressor", "Tweedie:variance_power=1.5", LENGTHS),
        ("Regressor", "RMSEWithUncertainty", LENGTHS),
        ("Regressor", "MultiRMSE", np.stack([LENGTHS, -LENGTHS], axis=1)),
        ("Classifier", "CrossEntropy", LENGTHS / 80),
        ("Classifier", "MultiClassOneVsAll", (LENGTHS // 10 * 10).astype(int)),
        ("Classifier", "MultiLogloss", np.stack([LENGTHS > 40, LENGTHS > 50], axis=1) * 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_loss_gives_what_its_estimator_does(tmp_path, kind, loss, target):
    model = getattr(catboost, f"CatBoost{kind}")(loss_function=loss, **QUIET).fit(ROWS, target)
    rows = served(model, tmp_path).run(*({"x": row} for row in ROWS))
    own = model.predict(ROWS).squeeze()
    assert_same([row["label" if kind == "Classifier" else "prediction"] for row in rows], own)
    if kind == "Classifier":
        assert_same([row["probabilities"] for row in rows], model.predict_proba(ROWS))


def test_stored_pickles_keep_the_outputs_that_they_were_registered_with(tmp_path):
    rows, x = [{"x": row} for row in ROWS], {"name": "x", "datatype": "FP64", "shape": [2]}
    for model, label in (
        (catboost.CatBoostRegressor(**QUIET), {"datatype": "FP64", "shape": []}),
        (catboost.CatBoostClassifier(**QUIET), {"datatype": "INT64", "shape": [1]}),
    ):
        file = pickled(model.fit(ROWS, (LENGTHS // 10).astype(int)), tmp_path)
        answers = stored(file, [x], [{"name": "label", **label}]).run(*rows)
        assert_same([row["label"] for row in answers], model.predict(ROWS))


def test_a_file_that_is_no_model_is_refused(tmp_path):
    (tmp_path / "model.cbm").write_text("{}")
    with pytest.raises(InvalidConfig, match=r"model\.cbm: not a model that CatBoost"):
        loaded(tmp_path)


def test_an_mlflow_folder_runs_without_mlflow_or_trust(stack, tmp_path):
    import mlflow.catboost
    from mlflow.models import infer_signature

    model = catboost.CatBoostClassifier(**KINDS, **QUIET).fit(TABLE, SPECIES)
    mlflow.catboost.save_model(
        model,
        tmp_path / "saved",
        signature=infer_signature(TABLE),
        pip_requirements=[f"catboost=={catboost.__version__}"],
    )
    with batchline.Client(stack.url, stack.manage_key) as client:
        ref = client.register("catboost-mlflow", tmp_path / "saved")
        results = client.predict(ref, TABLE, outputs=["probabilities", "contributions"])
    assert version_of(stack, ref)["config"]["runtime"] == "catboost"
    assert_same([result["probabilities"] for result in results], model.predict_proba(TABLE))
    shap = model.get_feature_importance(catboost.Pool(TABLE, **KINDS), type="ShapValues")
    assert_same([result["contributions"] for result in results], shap)
