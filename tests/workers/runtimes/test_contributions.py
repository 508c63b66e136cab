import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import batchline
from batchline.core.data.checks import check_rows
from batchline.core.data.items import Block
from tests.support.inspected import loaded
from tests.support.real_tables import penguins
from tests.workers.runtimes.frames import categorical, imputing, pickled, rows_of
from tests.workers.runtimes.served import assert_same
from workers.runtimes.contributions import EXPLAINED

pytestmark = pytest.mark.heavy
xgboost = pytest.importorskip("xgboost")
lightgbm = pytest.importorskip("lightgbm")
catboost = pytest.importorskip("catboost")

RAW = penguins()
SPECIES = RAW.pop("species")
TABLE = categorical(RAW)
CODES = SPECIES.astype("category").cat.codes.to_numpy().astype(int)
TARGETS = {"several": CODES, "two": (CODES == 1).astype(int)}


def explained(version, frame):
    blocks = check_rows(version.version.signature, rows_of(frame)).blocks
    rows = version.executor().run([Block(b.indexes, b.tensors, EXPLAINED) for b in blocks]).rows()
    return np.array([row["contributions"] for row in rows])


def fit_xgboost(rows, target):
    model = xgboost.XGBClassifier(n_estimators=5, enable_categorical=True).fit(rows, target)
    matrix = xgboost.DMatrix(rows, enable_categorical=True)
    return model, model.get_booster().predict(matrix, pred_contribs=True)


def fit_lightgbm(rows, target):
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(rows, target)
    values = model.predict(rows, pred_contrib=True)
    return model, values.reshape(len(values), -1, rows.shape[1] + 1).squeeze()


def fit_catboost(rows, target):
    model = catboost.CatBoostClassifier(5, verbose=0, allow_writing_files=False).fit(rows, target)
    return model, model.get_feature_importance(catboost.Pool(rows), type="ShapValues")


@pytest.mark.parametrize("classes", TARGETS)
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_booster_gives_its_librarys_contributions(tmp_path, library, classes):
    if library == "xgboost":
        model, expected = fit_xgboost(TABLE, TARGETS[classes])
        model.save_model(tmp_path / "model.ubj")
    else:
        model, expected = fit_lightgbm(TABLE, TARGETS[classes])
        model.booster_.save_model(tmp_path / "model.lgb")
    version = loaded(tmp_path, {"runtime_options": {"classes": model.classes_.tolist()}})
    (spec,) = version.version.signature.on_request
    assert (spec.columns, spec.shape) == ((*TABLE, "bias"), expected.shape[1:])
    assert spec.classes == ((0, 1, 2) if classes == "several" else ())
    assert_same(explained(version, TABLE), expected)


@pytest.mark.parametrize("fit", [fit_xgboost, fit_lightgbm, fit_catboost])
def test_a_pipeline_explains_the_columns_that_reach_its_booster(tmp_path, fit):
    model = imputing("passthrough", ["body_mass_g"], ["island"], ["year"]).fit(RAW)
    names = model[0].get_feature_names_out().tolist()
    booster, expected = fit(model[0].transform(RAW), CODES)
    model.steps[-1] = ("booster", booster)
    version = loaded(pickled(model, tmp_path))
    assert version.version.signature.on_request[0].columns == (*names, "bias")
    assert_same(explained(version, RAW), expected)


def test_a_model_whose_library_has_no_such_call_offers_none(tmp_path):
    numbers = RAW.select_dtypes("number")
    forest = RandomForestClassifier(2).fit(numbers, CODES)
    assert loaded(pickled(forest, tmp_path)).version.signature.on_request == ()


def test_only_a_caller_who_asks_gets_them(stack, tmp_path):
    model, expected = fit_xgboost(TABLE, CODES)
    with batchline.Client(stack.url, stack.manage_key) as client:
        ref = client.register("explained", model, example=TABLE)
        assert client.predict(ref, TABLE[:2])[0].outputs.keys() == {"label", "probabilities"}
        results = client.predict(ref, TABLE, outputs=["label", "contributions"])
    assert results[0].outputs.keys() == {"label", "contributions"}
    assert_same([result["contributions"] for result in results], expected)
