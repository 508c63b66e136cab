import subprocess
import sys
import threading
from importlib import import_module, metadata

import cloudpickle
import numpy as np
import pytest
import sklearn
from scipy.stats import uniform
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from batchline.client.saving import estimators
from batchline.core.config.options import to_data
from batchline.core.config.version_config import parse_config
from batchline.core.errors import Forbidden, InvalidConfig
from tests.support.inspected import loaded
from tests.workers.runtimes.frames import NUMBERS, birds, imputing
from workers.environments.plan import make_plan

FRAME, SPECIES = birds()
NUMERIC = FRAME[NUMBERS].fillna(4)
NOTEBOOK = """
import sys, numpy as np
from pathlib import Path
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from batchline.client.saving import save_model

class Shout(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None): return self
    def transform(self, X): return [text.upper() for text in X]

for own in ([], [Shout()]):
    steps = TfidfVectorizer(stop_words="english"), RandomForestClassifier(2, random_state=0)
    model = make_pipeline(*own, *steps).fit(["a good day", "a bad night"] * 5, [1, 0] * 5)
    save_model(model, Path(sys.argv[1]), None, True)
"""


def by_index():
    """Columns as a notebook chooses them: by a pandas Index, and by a selector."""
    numbers = FRAME.select_dtypes("number").columns
    texts = make_column_selector("region")
    columns = make_column_transformer((SimpleImputer(), numbers), (OneHotEncoder(), texts))
    return make_pipeline(columns, HistGradientBoostingClassifier(max_iter=3))


def searched():
    grid = {"logisticregression__C": uniform(0.5, 1)}
    return RandomizedSearchCV(imputing(LogisticRegression()), grid, n_iter=1, cv=2)


def searched_inside():
    def scorer(model, rows, labels):
        return model.score(rows, labels)

    return imputing(GridSearchCV(RandomForestClassifier(2), {}, scoring=scorer, cv=2))


@pytest.mark.parametrize("make", [by_index, searched, searched_inside])
def test_an_ordinary_pipeline_needs_no_trust(save, make):
    model = make().fit(FRAME, SPECIES)
    saved = save(model, FRAME)
    assert list(saved.files) == ["model.skops"]
    saved.assert_serves(FRAME, label=model.predict(FRAME), probabilities=model.predict_proba(FRAME))


def test_only_the_packages_that_a_model_needs_are_recorded_and_nothing_is_built(save):
    saved = save(Ridge().fit(NUMERIC.to_numpy(), FRAME["wing"]))
    names = ("numpy", "scikit-learn", "scipy", "skops")
    assert saved.config.environment.requirements == tuple(
        f"{name}=={metadata.version(name)}" for name in names
    )
    assert saved.config.environment.python is None
    assert make_plan(saved.config, saved.folder, False, "cpu", {}).unmet == ()
    assert save(Ridge().fit(NUMERIC, FRAME["wing"])).packages == {*names, "pandas"}


def test_a_users_config_wins_package_by_package(save):
    saved = save(Ridge().fit(NUMERIC, FRAME["wing"]))
    given = {"environment": {"requirements": ["NumPy==2.2.0"]}, "batching": {"max_items": 5}}
    config = saved.model.configured(parse_config(given))
    assert [r for r in config.environment.requirements if "py==" in r.lower()] == [
        f"scipy=={metadata.version('scipy')}",
        "NumPy==2.2.0",
    ]
    assert (config.runtime, config.batching.max_items) == ("sklearn", 5)


def test_the_models_columns_are_picked_from_a_wider_example(save):
    model = by_index().fit(FRAME, SPECIES)
    wider = FRAME.assign(species=SPECIES).iloc[:, ::-1]
    saved = save(model, wider).model
    assert (saved.columns, saved.unread) == (tuple(FRAME), {"sex", "ringed"})
    assert saved.answer(wider)["label"].tolist() == model.predict(FRAME).tolist()
    with pytest.raises(InvalidConfig, match=r"example: it lacks columns .*wing"):
        save(model, FRAME.drop(columns="wing"))


def test_a_notebooks_setting_for_frames_goes_with_the_model(save):
    with sklearn.config_context(transform_output="pandas"):
        by_name = make_column_transformer((StandardScaler(), ["wing"]))
        model = make_pipeline(SimpleImputer(), by_name, Ridge()).fit(NUMERIC, FRAME["ringed"])
        saved, expected = save(model), model.predict(NUMERIC)
    object.__setattr__(saved.model, "answer", lambda rows: {})
    saved.assert_serves(NUMERIC, prediction=expected)


@pytest.fixture
def features(tmp_path, monkeypatch):
    """A module beside the notebook, which uses another, and an installed package when called."""
    (tmp_path / "my_units.py").write_text("def in_grams(x):\n    return x * 1000\n")
    (tmp_path / "my_features.py").write_text(
        "import my_units\n"
        "def add_grams(frame):\n"
        "    import yaml\n"
        "    return frame.assign(grams=my_units.in_grams(frame['body mass']))\n"
        "def too_late(frame):\n"
        "    import my_units\n"
        "    return frame\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("my_features")
    for name in ("my_features", "my_units"):
        sys.modules.pop(name, None)


def test_a_function_of_ones_own_is_named_and_goes_along_with_trust(save, features, tmp_path):
    model = make_pipeline(FunctionTransformer(features.add_grams), Ridge())
    expected = model.fit(NUMERIC, FRAME["ringed"]).predict(NUMERIC)
    with pytest.raises(Forbidden, match=r"code of your own: add_grams.*trust_code=True"):
        save(model, NUMERIC)
    saved = save(model, NUMERIC, trust_code=True)
    assert saved.config.environment.python == "{}.{}".format(*sys.version_info)
    assert saved.packages == {"cloudpickle", "numpy", "pandas", "pyyaml", "scikit-learn", "scipy"}
    assert cloudpickle.list_registry_pickle_by_value() == set()
    for name in ("my_features", "my_units"):
        (tmp_path / f"{name}.py").unlink()
        del sys.modules[name]
    saved.assert_serves(NUMERIC, prediction=expected)


def test_a_global_that_a_function_uses_is_left_as_it_was(save, tmp_path):
    notebook = {"__name__": "__main__"}
    notebook["scaler"] = make_pipeline(StandardScaler(), memory=str(tmp_path)).fit(NUMERIC)
    scale = FunctionTransformer(eval("lambda rows: scaler.transform(rows)", notebook))
    model = make_pipeline(scale, Ridge()).fit(NUMERIC, FRAME["ringed"])
    model[0].library_ = np
    save(model, trust_code=True).assert_serves(NUMERIC, prediction=model.predict(NUMERIC))
    assert notebook["scaler"].memory == str(tmp_path)


def test_a_local_import_that_the_server_would_lack_is_refused(save, features):
    model = make_pipeline(FunctionTransformer(features.too_late), Ridge())
    with pytest.raises(InvalidConfig, match="too_late imports my_units when it is called"):
        save(model.fit(NUMERIC, FRAME["ringed"]), trust_code=True)


def test_two_runs_of_a_script_save_the_same_bytes(tmp_path):
    runs = []
    for name in ("first", "second"):
        (folder := tmp_path / name).mkdir()
        subprocess.run([sys.executable, "-c", NOTEBOOK, folder], check=True)
        runs.append({file.name: file.read_bytes() for file in folder.iterdir()})
    assert runs[0].keys() == {"model.skops", "model.pkl"}
    assert [name for name in runs[0] if runs[0][name] != runs[1][name]] == []


def test_without_skops_the_error_says_what_to_install(save, monkeypatch):
    monkeypatch.setattr(estimators, "find_spec", lambda name: None)
    model = Ridge().fit(NUMERIC, FRAME["wing"])
    with pytest.raises(InvalidConfig, match=r"pip install 'skops>=0.13'"):
        save(model)
    assert list(save(model, trust_code=True).files) == ["model.pkl"]


def holding_a_lock():
    model = Ridge().fit(NUMERIC, FRAME["wing"])
    model.lock_ = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (Ridge(), "the Ridge is not fitted"),
        (make_pipeline(TfidfVectorizer(), Ridge()), "the Pipeline is not fitted"),
        (GridSearchCV(Ridge(), {}), "the GridSearchCV is not fitted"),
        (Ridge, "cannot register the class Ridge"),
        (np.zeros(3), "cannot register a ndarray; give a path, or a fitted model of"),
        (None, "cannot register a NoneType"),
        (holding_a_lock(), "the Ridge cannot be saved: TypeError: cannot pickle '_thread.lock'"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_fitted_model_is_refused(save, model, problem):
    with pytest.raises(InvalidConfig, match=problem):
        save(model, trust_code=True)


def test_a_model_in_memory_is_registered_once_and_served(manager):
    model = imputing(LogisticRegression()).fit(FRAME, SPECIES)
    refs = [manager.register("in-memory", model, example=FRAME, if_changed=True) for _ in "12"]
    assert refs == ["in-memory@1"] * 2
    results = manager.predict("in-memory", FRAME)
    assert [result["label"] for result in results] == model.predict(FRAME).tolist()


def test_own_code_that_was_trained_on_polars_gets_polars(save):
    import polars as pl

    def prepare(frame):
        return frame.select(pl.col("age").log().fill_null(0), pl.col("size").to_physical())

    sizes = pl.Series(["S", "L", "M", "L"], dtype=pl.Enum(["S", "M", "L"]))
    frame = pl.DataFrame({"age": [20.0, None, 61.0, 35.0], "size": sizes})
    model = make_pipeline(FunctionTransformer(prepare), Ridge()).fit(frame, [1, 2, 3, 5])
    saved = save(model, frame, trust_code=True)
    assert {"polars", "pyarrow"} <= saved.packages
    version = loaded(saved.folder, to_data(saved.config), sample=saved.sample)
    served = [row["prediction"] for row in version.run(*frame.to_dicts())]
    assert served == pytest.approx(model.predict(frame))
