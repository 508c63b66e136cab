"""LightGBM and XGBoost: the categories, classes and missing values that their files leave open."""

import json

import numpy as np
import pandas
import pytest
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from batchline.core.errors import BatchlineError
from tests.support.inspected import loaded
from tests.support.models import tensor
from tests.workers.runtimes.frames import (
    assert_gives,
    before,
    birds,
    categorical,
    imputing,
    pickled,
    refusal,
    rows_of,
    since,
    stored,
)

pytestmark = [pytest.mark.heavy, pytest.mark.small]

FRAME, SPECIES = birds(300)
FRAME = categorical(FRAME)
CODES = np.unique(SPECIES, return_inverse=True)[1]
PREDICTION = [tensor("prediction", "FP64")]


def light(kind, frame, target, folder, **fitting):
    import lightgbm

    model = getattr(lightgbm, f"LGBM{kind}")(n_estimators=8, min_data_per_group=5, verbose=-1)
    model.fit(frame, target, **fitting).booster_.save_model(folder / "model.lgb")
    return model, folder / "model.lgb"


def extreme(kind, frame, target, folder, **options):
    import xgboost

    categories = options.get("booster") != "gblinear"
    if categories and before("xgboost", "2.0"):
        options["tree_method"] = "hist"
    model = getattr(xgboost, f"XGB{kind}")(n_estimators=8, enable_categorical=categories, **options)
    model.fit(frame, target).save_model(folder / "model.json")
    return model, (folder / "model.json").rename(folder / "model.xgb")


def options(**given):
    return {"runtime_options": given}


def categories_of(frame, train=extreme):
    """The config that a model of this frame needs: XGBoost kept no categories before 3.1."""
    if train is light or not before("xgboost", "3.1"):
        return None
    columns = frame.select_dtypes("category")
    return options(categories={name: list(frame[name].cat.categories) for name in columns})


def flats(zones, grades):
    """A column of integers, and an ordered category, which LightGBM takes as a number."""
    random = np.random.default_rng(0)
    grade = pandas.Categorical(random.choice(grades, 300), grades, ordered=True)
    frame = pandas.DataFrame({"zone": random.choice(zones, 300), "grade": grade})
    return frame, (frame["zone"] == zones[1]) * 9.0 + grade.codes * 4


@pytest.mark.parametrize("train", [light, extreme])
@pytest.mark.parametrize("saved", ["by itself", "pickled", "in a pipeline"])
def test_gaps_texts_booleans_and_spaces_in_names_need_no_config(tmp_path, train, saved):
    model, file = train("Classifier", FRAME, CODES, tmp_path)
    if saved == "in a pipeline":
        model = imputing(model).fit(FRAME, CODES)
    if saved != "by itself":
        file.unlink()
        file = pickled(model, tmp_path)
    version = loaded(file, None if saved == "in a pipeline" else categories_of(FRAME, train))

    name = version.config.signature.inputs[1].name
    assert name.replace("_", " ") == "body mass"
    assert_gives(version, FRAME, probabilities=model.predict_proba(FRAME))
    frame = FRAME.rename(columns={"body mass": name})
    assert_gives(version, frame, probabilities=model.predict_proba(FRAME))
    assert refusal(version, rows_of(frame.drop(columns="sex"))[0]).path == "sex"
    assert (version.inspection.runs_alone, version.inspection.keys_apart) == ("", "")


@pytest.mark.parametrize("holder", ["pipeline", "search", "votes"])
def test_lightgbm_keeps_its_columns_inside_another_estimator(tmp_path, holder):
    model, file = light("Classifier", FRAME, CODES, tmp_path)
    file.unlink()
    model = {
        "pipeline": make_pipeline("passthrough", model),
        "search": GridSearchCV(model, {"num_leaves": [4]}, cv=2),
        "votes": VotingClassifier([("a", model)], voting="soft"),
    }[holder].fit(FRAME, CODES)
    assert_gives(loaded(pickled(model, tmp_path)), FRAME, probabilities=model.predict_proba(FRAME))


@pytest.mark.parametrize("grades", [[10, 20, 30], ["low", "mid", "high"]])
@pytest.mark.parametrize("pickle", [False, True])
def test_lightgbm_categories_belong_to_the_columns_that_had_them(tmp_path, grades, pickle):
    frame, price = flats([10, 20, 30], grades)
    model, file = light("Regressor", frame, price, tmp_path, categorical_feature=["zone"])
    if pickle:
        file.unlink()
        file = pickled(model, tmp_path)
    assert_gives(loaded(file), frame, prediction=model.predict(frame))


def test_lightgbm_with_ordered_and_unordered_texts_needs_no_config(tmp_path):
    size = pandas.cut(FRAME["wing"], 3, labels=["small", "middling", "large"])
    frame = FRAME.assign(size=size)
    model, file = light("Regressor", frame, CODES + size.cat.codes, tmp_path)
    assert_gives(loaded(file), frame, prediction=model.predict(frame))


def test_lightgbm_categories_that_fit_two_columns_must_be_declared(tmp_path):
    frame, price = flats([0, 1, 2], [1, 2, 3])
    model, file = light("Regressor", frame, price, tmp_path, categorical_feature=["zone"])
    with pytest.raises(BatchlineError, match=r"category_columns: .*one of zone, grade"):
        loaded(file)
    with pytest.raises(BatchlineError, match="these do not fit"):
        loaded(file, options(category_columns=["zone", "grade"]))
    version = loaded(file, options(category_columns=["grade"]))
    assert_gives(version, frame, prediction=model.predict(frame))

    old = stored(file, [tensor("zone", "INT64"), tensor("grade", "FP64")], PREDICTION)
    assert "category_columns" in str(old.run({"zone": 1, "grade": 3}))


def test_stored_lightgbm_version_keeps_serving_numbers_that_could_be_codes(tmp_path):
    frame = pandas.DataFrame(
        {"sex": pandas.Categorical(CODES % 2 + 1), "ringed": FRAME["ringed"] * 1}
    )
    model, file = light("Regressor", frame, CODES, tmp_path)
    old = stored(file, [tensor("sex", "INT64"), tensor("ringed", "FP64")], PREDICTION)
    assert_gives(old, frame, prediction=model.predict(frame))


@pytest.mark.parametrize("named", [False, True])
def test_lightgbm_with_integer_categories_among_texts_needs_no_config(tmp_path, named):
    frame = FRAME[["region", "wing", "sex", "ringed"]].assign(wing=FRAME["wing"] % 3 + 1)
    marked = ["region", "wing", "sex"] if named else "auto"
    frame = frame if named else frame.astype({"wing": "category"})
    model, file = light("Regressor", frame, CODES, tmp_path, categorical_feature=marked)
    assert_gives(loaded(file), frame, prediction=model.predict(frame))


def test_stored_lightgbm_version_with_misplaced_categories_answers_rightly(tmp_path):
    frame, price = flats([10, 20, 30], [10, 20, 30])
    model, file = light("Regressor", frame, price, tmp_path, categorical_feature=["zone"])
    old = stored(file, [tensor("zone", "INT64"), tensor("grade", "FP64")], PREDICTION)
    assert_gives(old, frame, prediction=model.predict(frame))


def test_lightgbm_index_is_a_label_only_once_the_classes_are_declared(tmp_path):
    model, file = light("Classifier", FRAME, CODES + 1, tmp_path)
    signature = loaded(file).config.signature
    assert [spec.name for spec in signature.outputs] == ["class_index", "probabilities"]

    version = loaded(file, options(classes=[1, 2, 3]))
    assert_gives(version, FRAME, label=model.predict(FRAME))
    assert {spec.classes for spec in version.config.signature.outputs} == {(1, 2, 3)}
    with pytest.raises(BatchlineError, match="has 3 different classes"):
        loaded(file, options(classes=[1, 2]))
    with pytest.raises(BatchlineError, match=r"runtime_options: \{classes"):
        loaded(file, {"signature": {"outputs": [tensor("label", "INT64")]}})


def test_xgboost_categories_that_its_file_lacks_must_be_declared(tmp_path):
    frame, price = flats([0, 1, 2], [1, 2, 3])
    model, file = extreme("Regressor", frame, price, tmp_path)
    assert_gives(loaded(file, categories_of(frame)), frame, prediction=model.predict(frame))
    # As releases before 3.1 saved it.
    saved = json.loads(file.read_text())
    (model_part := saved["learner"]["gradient_booster"]["model"]).pop("cats", None)
    for tree in model_part["trees"]:
        for node in tree["categories_nodes"]:
            tree["split_conditions"][node] = np.nan
    file.write_text(json.dumps(saved))

    with pytest.raises(BatchlineError, match=r"categories: \{grade: "):
        loaded(file)
    with pytest.raises(BatchlineError, match=r"categories: \{grade: "):
        stored(file, [tensor("zone", "FP64"), tensor("grade", "FP64")], PREDICTION).executor()
    column = {"name": "grade", "categories": [1, 2, 3]}
    table = {"translator": {"name": "table", "options": {"columns": [column]}}}
    for config in (options(categories={"grade": [1, 2, 3]}), table):
        assert_gives(loaded(file, config), frame, prediction=model.predict(frame))


def test_xgboost_categories_that_its_file_cuts_short_must_be_declared(tmp_path):
    since("xgboost", "3.1")
    frame, price = flats([0, 1, 2], towns := ["zürich", "bern", "genève"])
    model, file = extreme("Regressor", frame, price, tmp_path)
    with pytest.raises(BatchlineError, match="does not hold the categories of grade in full"):
        loaded(file)
    version = loaded(file, options(categories={"grade": towns}))
    assert_gives(version, frame, prediction=model.predict(frame))

    old = stored(file, [tensor("zone", "FP64"), tensor("grade", "FP64")], PREDICTION)
    assert_gives(old, frame.assign(grade=frame["grade"].cat.codes), prediction=model.predict(frame))


@pytest.mark.parametrize("booster", ["gbtree", "gblinear"])
def test_xgboost_number_for_missing_is_declared_or_read_where_it_was_saved(tmp_path, booster):
    gaps = FRAME[["body mass", "wing"]]
    marked, target = gaps.fillna(-999), gaps["body mass"].fillna(10)
    model, file = extreme("Regressor", marked, target, tmp_path, missing=-999, booster=booster)
    (tmp_path / "own").mkdir()
    declared = loaded(file.rename(tmp_path / "own" / file.name), options(missing=-999))
    (tmp_path / "pickled").mkdir()
    # As releases before 2.0 saved it.
    (tmp_path / "old").mkdir()
    old = model.get_booster().copy()
    old.set_attr(scikit_learn=json.dumps({"missing": -999, "_estimator_type": "regressor"}))
    old.save_model(tmp_path / "old/model.ubj")
    others = loaded(pickled(model, tmp_path / "pickled")), loaded(tmp_path / "old")
    for version in (declared, *others):
        for sent in (marked, gaps):
            assert_gives(version, sent, prediction=model.predict(marked))


@pytest.mark.parametrize(("train", "library"), [(light, "LightGBM"), (extreme, "XGBoost")])
def test_answer_that_is_not_the_librarys_fails_the_version(tmp_path, monkeypatch, train, library):
    from workers.runtimes.tabular.features import Features

    _, file = train("Classifier", FRAME, CODES, tmp_path)
    right = Features.matrix
    monkeypatch.setattr(Features, "matrix", lambda *given: right(*given)[:, ::-1])
    with pytest.raises(BatchlineError, match=f"would not be what {library} gives"):
        loaded(file, categories_of(FRAME, train))


@pytest.mark.parametrize("pickle", [False, True])
@pytest.mark.parametrize(
    ("train", "grades"), [(light, [1, 2, 3]), (extreme, ["zürich", "bern", "genève"])]
)
def test_categories_in_the_signature_need_no_options(tmp_path, train, grades, pickle):
    frame, price = flats([0, 1, 2], grades)
    frame.loc[::9, "grade"] = np.nan
    marked = {"categorical_feature": ["zone"]} if train is light else {}
    model, file = train("Regressor", frame, price, tmp_path, **marked)
    if pickle:
        file.unlink()
        file = pickled(model, tmp_path)
    datatype = "INT64" if train is light else "STRING"
    grade = tensor("grade", datatype, dtype="category", categories=grades, ordered=True)
    version = loaded(file, {"signature": {"inputs": [tensor("zone", "INT64"), grade]}})
    assert_gives(version, frame, prediction=model.predict(frame))
