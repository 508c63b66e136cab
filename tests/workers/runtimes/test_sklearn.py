"""What the scikit-learn runtime reads from a fitted model."""

from pkgutil import resolve_name

import joblib
import numpy as np
import pytest
import sklearn
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    VotingClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from sklearn.tree import DecisionTreeClassifier

from batchline.core.errors import BatchlineError
from tests.support.inspected import loaded
from tests.support.models import tensor
from tests.workers.runtimes.frames import (
    NUMBERS,
    TEXTS,
    assert_gives,
    before,
    birds,
    categorical,
    imputing,
    pickled,
    refusal,
    rows_of,
    since,
)
from tests.workers.runtimes.served import assert_same

FRAME, SPECIES = birds()
IRIS = load_iris(as_frame=True)
TREE = DecisionTreeClassifier(max_depth=5, random_state=0)
MODELS = {
    "imputers": imputing(LogisticRegression()),
    "a search": GridSearchCV(imputing(TREE), {"decisiontreeclassifier__max_depth": [4]}, cv=2),
    "calibrated": CalibratedClassifierCV(imputing(TREE), cv=2),
    "votes": VotingClassifier([("a", imputing(TREE))], voting="soft"),
    "a gap as a category": make_pipeline(
        make_column_transformer((OneHotEncoder(), TEXTS), remainder="passthrough"), TREE
    ),
    "columns by type": make_pipeline(
        make_column_transformer(
            (OrdinalEncoder(), make_column_selector(dtype_exclude="number")),
            (SimpleImputer(), make_column_selector(dtype_include="number")),
        ),
        TREE,
    ),
    "a constant for a gap": make_pipeline(
        make_column_transformer(
            (SimpleImputer(strategy="constant", fill_value="?"), TEXTS), remainder="passthrough"
        ),
        make_column_transformer((OneHotEncoder(), [0, 1]), remainder="passthrough"),
        TREE,
    ),
    "categories of its own": HistGradientBoostingClassifier(max_iter=3),
}
SINCE = {"categories of its own": "1.6"} | dict.fromkeys(
    ["a gap as a category", "columns by type", "a constant for a gap"], "1.3"
)


@pytest.mark.parametrize("kind", MODELS)
def test_gaps_texts_and_booleans_need_no_config(tmp_path, kind):
    since("sklearn", SINCE.get(kind, "1.0"))
    frame = categorical(FRAME) if kind == "categories of its own" else FRAME
    model = sklearn.clone(MODELS[kind]).fit(frame, SPECIES)
    version = loaded(pickled(model, tmp_path))

    assert_gives(
        version, frame, label=model.predict(frame), probabilities=model.predict_proba(frame)
    )
    inputs, outputs = version.config.signature.inputs, version.config.signature.outputs
    assert inputs[0].not_missing == ("NA",)
    assert {spec.classes for spec in outputs} == {("auk", "gull", "tern")}
    assert (version.inspection.runs_alone, version.inspection.keys_apart) == ("", "")


@pytest.mark.heavy
@pytest.mark.parametrize("suffix", ["joblib", "skops"])
@pytest.mark.parametrize("named", [False, True], ids=["array", "frame"])
@pytest.mark.parametrize(
    "kind",
    [
        "ensemble.RandomForestClassifier",
        "ensemble.GradientBoostingClassifier",
        "ensemble.GradientBoostingRegressor",
        "ensemble.HistGradientBoostingClassifier",
        "ensemble.HistGradientBoostingRegressor",
        "ensemble.IsolationForest",
        "linear_model.LogisticRegression",
        "linear_model.Ridge",
        "linear_model.SGDClassifier",
        "naive_bayes.GaussianNB",
        "neighbors.KNeighborsClassifier",
        "neural_network.MLPClassifier",
        "svm.SVC",
        "cluster.KMeans",
        "decomposition.PCA",
    ],
)
def test_usual_estimator_gives_its_own_answers(tmp_path, kind, named, suffix):
    import skops.io

    data = IRIS.data if named else IRIS.data.to_numpy()
    model = resolve_name(f"sklearn.{kind}")()
    small = {"n_estimators": 5, "max_iter": 5}
    model.set_params(**{name: small[name] for name in small.keys() & model.get_params().keys()})
    model.fit(data, IRIS.target)
    (joblib if suffix == "joblib" else skops.io).dump(model, tmp_path / f"model.{suffix}")
    version = loaded(tmp_path, trusted=suffix == "joblib" or before("sklearn", "1.2"))

    rows = version.run(*(rows_of(data) if named else [{"x": row} for row in data]))
    for spec in version.config.signature.outputs:
        method = {"probabilities": "predict_proba", "transformed": "transform"}.get(spec.name)
        assert_same([row[spec.name] for row in rows], getattr(model, method or "predict")(data))


def test_dropped_column_takes_anything_and_a_used_one_must_be_sent(tmp_path):
    frame = FRAME.assign(remark="seen twice")
    model = imputing(TREE).fit(frame, SPECIES)
    version = loaded(pickled(model, tmp_path))

    for sent in (frame, FRAME, FRAME.assign(remark=7)):
        assert_gives(version, sent[:9], probabilities=model.predict_proba(frame[:9]))
    assert refusal(version, rows_of(FRAME.drop(columns="sex"))[0]).path == "sex"


def test_gap_that_the_model_cannot_take_is_refused_by_name(tmp_path):
    model = imputing(LogisticRegression()).fit(FRAME, SPECIES)
    version = loaded(pickled(model, tmp_path))
    assert refusal(version, rows_of(FRAME)[0] | {"ringed": None}).path == "ringed"
    (error,) = version.run(rows_of(FRAME)[0] | {"ringed": "NaN"})
    assert (error.code, error.path) == ("invalid_input", "ringed")


@pytest.mark.parametrize("name", ["ringed", "wing"])
def test_booleans_or_integers_that_were_encoded_as_objects_with_gaps(tmp_path, name):
    frame = FRAME[[name]].astype(object).mask(FRAME["sex"].isna(), axis=0)
    model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(frame, SPECIES)
    assert_gives(loaded(pickled(model, tmp_path)), frame, probabilities=model.predict_proba(frame))


def test_row_has_the_names_of_its_columns_in_the_models_order(tmp_path):
    file = pickled(Ridge().fit(IRIS.data, IRIS.target), tmp_path)
    row = tensor("x", "FP64", [4])
    (spec,) = loaded(file, {"signature": {"inputs": [row]}}).config.signature.inputs
    assert list(spec.columns) == IRIS.feature_names
    with pytest.raises(BatchlineError, match="the model's columns are sepal length"):
        loaded(file, {"signature": {"inputs": [row | {"columns": sorted(spec.columns)}]}})


def double(values):
    return values * 2


@pytest.mark.parametrize(("function", "apart"), [(double, True), (np.log1p, False)])
def test_pickle_with_its_owners_code_keeps_keys_apart(tmp_path, function, apart):
    model = make_pipeline(FunctionTransformer(function), Ridge()).fit(IRIS.data, IRIS.target)
    assert bool(loaded(pickled(model, tmp_path)).inspection.keys_apart) == apart


def test_answer_that_is_not_the_estimators_fails_the_version(tmp_path, monkeypatch):
    from workers.runtimes.tabular.sklearn import SklearnRuntime

    file = pickled(Ridge().fit(FRAME[NUMBERS].fillna(4), FRAME["wing"]), tmp_path)
    right = SklearnRuntime.predict
    monkeypatch.setattr(
        SklearnRuntime, "predict", lambda *given: {"prediction": right(*given)["prediction"] + 1}
    )
    with pytest.raises(BatchlineError, match="'prediction' would not be what Ridge gives"):
        loaded(file)


class Capped(BaseEstimator):
    """A step that learns nothing, so that scikit-learn takes it for not fitted."""

    def fit(self, data, _=None):
        return self

    def transform(self, data):
        return np.minimum(data, 6)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: make_pipeline(FunctionTransformer(), model),
        lambda model: GridSearchCV(model, {}, cv=2),
        lambda model: VotingClassifier([("a", model)], voting="soft"),
        lambda model: CalibratedClassifierCV(model, cv=2, ensemble=False),
    ],
    ids=["plain", "nested", "a search", "votes", "calibrated"],
)
def test_a_classifiers_preprocessing_runs_once_for_both_outputs(wrap, tmp_path, monkeypatch):
    data, labels = IRIS.data.to_numpy(), IRIS.target
    steps = SimpleImputer(), "passthrough", Capped(), LogisticRegression(max_iter=500)
    model = wrap(make_pipeline(*steps)).fit(data, labels)
    expected = model.predict(data), model.predict_proba(data)
    runtime = loaded(pickled(model, tmp_path)).executor().runtime
    calls, transform = [], SimpleImputer.transform
    monkeypatch.setattr(SimpleImputer, "transform", lambda *a: calls.append(a) or transform(*a))
    outputs = runtime.predict({"x": data})
    assert len(calls) == 1
    assert_same(outputs["label"], expected[0])
    assert_same(outputs["probabilities"], expected[1])
