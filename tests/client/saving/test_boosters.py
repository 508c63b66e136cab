import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from batchline.core.errors import InvalidConfig
from tests.support.real_tables import penguins
from tests.workers.runtimes.frames import imputing
from workers.environments.plan import make_plan

pytestmark = pytest.mark.heavy
xgboost = pytest.importorskip("xgboost")
lightgbm = pytest.importorskip("lightgbm")
catboost = pytest.importorskip("catboost")

LIGHTGBM = {"n_estimators": 8, "verbose": -1, "n_jobs": 1}
XGBOOST = {"n_estimators": 8, "enable_categorical": True, "n_jobs": 1}
CATBOOST = {"iterations": 8, "verbose": 0, "thread_count": 1, "allow_writing_files": False}

RAW = penguins().rename(columns={"body_mass_g": "body mass"})
SPECIES = RAW.pop("species")
CODES = SPECIES.astype("category").cat.codes.to_numpy().astype(int)
# Categories that are numbers, and ones that are not ASCII.
TABLE = RAW.replace({"Dream": "Rêve"}).astype(dict.fromkeys(["island", "sex", "year"], "category"))
NUMBERS = RAW.select_dtypes("number")
MASS = np.nan_to_num(RAW["body mass"], nan=4000)
NOISE = np.random.default_rng(0).integers(0, 3, len(RAW))


def answers(model, rows):
    if not hasattr(model, "predict_proba"):
        return {"prediction": model.predict(rows)}
    return {"label": model.predict(rows).squeeze(), "probabilities": model.predict_proba(rows)}


def stopped_xgboost():
    model = xgboost.XGBClassifier(early_stopping_rounds=3, **XGBOOST)
    model.fit(TABLE, CODES, eval_set=[(TABLE, NOISE)], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    return model, TABLE


def stopped_lightgbm():
    stop = [lightgbm.early_stopping(2, verbose=False)]
    shuffled = SPECIES.sample(frac=1, random_state=0).to_numpy()
    model = lightgbm.LGBMClassifier(**LIGHTGBM)
    return model.fit(TABLE, SPECIES, eval_set=[(TABLE, shuffled)], callbacks=stop), TABLE


def with_a_number_for_missing():
    rows = NUMBERS.mask(NUMBERS["bill_length_mm"] > 48).fillna(-999)
    return xgboost.XGBRegressor(missing=-999, **XGBOOST).fit(rows, MASS), rows


def several_labels():
    labels = np.stack([CODES == 0, MASS > 4000], axis=1).astype(int)
    return xgboost.XGBClassifier(**XGBOOST).fit(NUMBERS, labels), NUMBERS


def fitted(model, rows, target):
    return lambda: (model.fit(rows, target), rows)


def piped(final):
    return imputing(final, ["body mass", "bill_length_mm"], ["island", "sex"], ["year"])


@pytest.mark.parametrize(
    ("make", "file"),
    [
        pytest.param(stopped_xgboost, "model.ubj", marks=pytest.mark.small),
        (stopped_lightgbm, "model.lgb"),
        (with_a_number_for_missing, "model.ubj"),
        (several_labels, "model.skops"),
        (fitted(xgboost.XGBRFClassifier(**XGBOOST), NUMBERS.to_numpy(), CODES), "model.ubj"),
        (fitted(lightgbm.LGBMClassifier(**LIGHTGBM), TABLE, CODES == 1), "model.lgb"),
        (fitted(lightgbm.LGBMRegressor(**LIGHTGBM), NUMBERS.to_numpy(), MASS), "model.lgb"),
        (
            fitted(lightgbm.LGBMRegressor(objective="binary", **LIGHTGBM), NUMBERS, CODES == 1),
            "model.skops",
        ),
        (fitted(catboost.CatBoostClassifier(**CATBOOST), NUMBERS, CODES == 1), "model.cbm"),
        (fitted(piped(xgboost.XGBClassifier(**XGBOOST)), RAW, CODES), "model.skops"),
        (fitted(piped(lightgbm.LGBMClassifier(**LIGHTGBM)), RAW, SPECIES), "model.skops"),
        (fitted(piped(catboost.CatBoostClassifier(**CATBOOST)), RAW, SPECIES), "model.skops"),
        (fitted(piped(catboost.CatBoostRegressor(**CATBOOST)), RAW, MASS), "model.skops"),
    ],
)
def test_an_estimator_is_served_with_its_own_answers_and_no_trust(save, make, file):
    model, rows = make()
    saved = save(model, rows)
    assert list(saved.files) == [file]
    saved.assert_serves(rows, **answers(model, rows))
    assert make_plan(saved.config, saved.folder, False, "cpu", {}).unmet == ()
    assert save(model, rows).files == saved.files
    if file != "model.skops":
        assert len(saved.packages) == 1
        # A script that trains the model again makes no new version.
        assert save(*make()).files == saved.files


def test_a_booster_answers_as_its_own_predict_does(save):
    model, rows = stopped_xgboost()
    booster = model.get_booster()
    everything = booster.predict(xgboost.DMatrix(rows, enable_categorical=True))
    save(booster, rows).assert_serves(rows, probabilities=everything)
    save(model, rows)
    assert booster.attr("scikit_learn") is None
    options = {"objective": "binary", "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(options, lightgbm.Dataset(rows, CODES == 1), 5)
    second = booster.predict(rows)
    save(booster, rows).assert_serves(rows, probabilities=np.stack([1 - second, second], axis=1))


def test_a_notebooks_lambda_before_a_booster_brings_the_boosters_release(save):
    doubled = eval("lambda frame: frame * 2", {"__name__": "__main__"})
    model = make_pipeline(FunctionTransformer(doubled), lightgbm.LGBMRegressor(**LIGHTGBM))
    saved = save(model.fit(NUMBERS, MASS), NUMBERS, trust_code=True)
    saved.assert_serves(NUMBERS, prediction=model.predict(NUMBERS))
    assert {"lightgbm", "cloudpickle"} <= saved.packages
    assert not {"xgboost-cpu", "xgboost", "skops", "catboost"} & saved.packages


@pytest.mark.parametrize(
    "kind",
    [xgboost.XGBClassifier, xgboost.Booster, lightgbm.LGBMRegressor, catboost.CatBoostRegressor],
)
def test_an_unfitted_booster_is_refused(save, kind):
    with pytest.raises(InvalidConfig, match=f"the {kind.__name__} is not fitted"):
        save(kind())
