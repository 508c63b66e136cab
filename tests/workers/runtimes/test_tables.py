"""scikit-learn, XGBoost, LightGBM and MLflow give through a worker what they give directly."""

from importlib import import_module
from shutil import copytree

import numpy as np
import pytest

from batchline.core.config.options import to_data
from batchline.core.config.version_config import parse_config
from batchline.core.errors import BatchlineError
from registry.sources import prepare
from tests.support.inspected import inspected, loaded
from tests.support.models import tensor
from tests.workers.runtimes.frames import (
    assert_gives,
    before,
    birds,
    categorical,
    refusal,
    rows_of,
    since,
)
from tests.workers.runtimes.served import assert_same, served, version_of

pytestmark = pytest.mark.heavy


@pytest.fixture
def table():
    import pandas

    random = np.random.default_rng(0)
    frame = pandas.DataFrame(
        {
            "age": random.integers(1, 80, 300),
            "fare": random.random(300) * 50,
            "port": random.choice(["cork", "brest", "dover"], 300),
        }
    )
    score = (frame["port"] == "cork") * 30 + frame["fare"] - frame["age"] / 2
    frame.loc[1::7, "fare"] = np.nan
    return frame, (score > 15).to_numpy().astype(int), score.to_numpy()


def pipeline(final):
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    columns = make_column_transformer(
        (OneHotEncoder(), ["port"]), (SimpleImputer(), ["age", "fare"])
    )
    return make_pipeline(columns, final)


def imported(folder, runtime=None):
    """Load a source from a copy, as the store makes one: MLflow refuses the importer's links."""
    with prepare([folder], parse_config({"runtime": runtime})) as source:
        return loaded(copytree(source.folder, folder.with_name("copy")), to_data(source.config))


def price():
    import mlflow.pyfunc

    class Price(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return (model_input["age"] * params["rate"]).to_numpy()

    return Price()


@pytest.mark.small
def test_pipeline_saved_by_mlflow_is_served_over_named_columns(stack, table, tmp_path):
    import mlflow.sklearn
    from sklearn.linear_model import LogisticRegression

    frame, classes, _ = table
    model = pipeline(LogisticRegression()).fit(frame, np.array(["no", "yes"])[classes])
    mlflow.sklearn.save_model(
        model,
        tmp_path / "saved",
        input_example=frame[:3],
        pip_requirements=[],
        skops_trusted_types=["numpy.dtype"],
    )
    ref = stack.register("passengers", tmp_path / "saved")

    outputs = served(stack, ref, rows_of(frame[:6][["port", "fare", "age"]]))
    assert_same(outputs["label"], model.predict(frame[:6]))
    assert_same(outputs["probabilities"], model.predict_proba(frame[:6]))
    assert not version_of(stack, ref)["runs_alone"]
    good = rows_of(frame[:1])[0]
    results = stack.predict(ref, good, good | {"port": "oslo"}, good).json()["results"]
    assert [result["status"] for result in results] == ["ok", "error", "ok"]


@pytest.mark.small
def test_xgboost_with_categories_matches_its_classifier(stack, table, tmp_path):
    import xgboost

    frame, classes, _ = table
    frame = frame.astype({"port": "category"})
    model = xgboost.XGBClassifier(enable_categorical=True, early_stopping_rounds=2)
    model.fit(frame[:200], classes[:200], eval_set=[(frame[200:], classes[200:])], verbose=False)
    model.save_model(tmp_path / "booster.json")
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    ref = stack.register("boosted", tmp_path / "booster.json")

    outputs = served(stack, ref, rows_of(frame[:6]))
    assert_same(outputs["label"], model.predict(frame[:6]))
    assert_same(outputs["probabilities"], model.predict_proba(frame[:6]))
    (result,) = stack.predict(ref, {"age": 1, "fare": 1, "port": "oslo"}).json()["results"]
    assert (result["error"]["code"], result["error"]["path"]) == ("invalid_input", "port")


@pytest.mark.small
def test_lightgbm_with_categories_matches_its_classifier(stack, table, tmp_path):
    import lightgbm

    frame, _, score = table
    frame = frame.astype({"port": "category"})
    model = lightgbm.LGBMClassifier(n_estimators=10, verbose=-1, min_data_per_group=5)
    model.fit(frame, np.digitize(score, [0, 25]))
    text = model.booster_.model_to_string()
    (tmp_path / "model.txt").write_bytes(text.replace("\n", "\r\n").encode())
    ref = stack.register("light", tmp_path / "model.txt")

    sample = frame[:6].astype({"port": str})
    sample.loc[5, "port"] = "oslo"
    outputs = served(stack, ref, rows_of(sample))
    sample = sample.astype({"port": "category"})
    assert_same(outputs["class_index"], model.predict(sample))
    assert_same(outputs["probabilities"], model.predict_proba(sample))


def test_skops_forest_needs_no_trust_and_no_example(table, tmp_path):
    import skops.io
    from sklearn.ensemble import RandomForestRegressor

    frame, _, score = table
    model = pipeline(RandomForestRegressor(5, random_state=0)).fit(frame, score)
    skops.io.dump(model, tmp_path / "model.skops")
    version = inspected(tmp_path, trusted=False)

    assert [(s.name, s.datatype) for s in version.config.signature.inputs] == [
        ("age", "FP64"),
        ("fare", "FP64"),
        ("port", "STRING"),
    ]
    assert_same(
        [r["prediction"] for r in version.run(*rows_of(frame[:4]))], model.predict(frame[:4])
    )


def test_declared_columns_need_no_example_though_dummy_inputs_are_no_categories(table, tmp_path):
    import joblib
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    frame, _, score = table
    model = GridSearchCV(pipeline(Ridge()), {"ridge__alpha": [1, 2]}, cv=2).fit(frame, score)
    joblib.dump(model, tmp_path / "model.pkl")
    columns = [
        tensor("port", "STRING"),
        tensor("age", "INT64"),
        tensor("fare", "FP64", optional=True),
    ]
    version = loaded(tmp_path, {"signature": {"inputs": columns}})

    assert not any("untested" in note for note in version.inspection.notes)
    rows = version.run(*rows_of(frame[:3]))
    assert_same([row["prediction"] for row in rows], model.predict(frame[:3]))


def test_skops_vectorizer_that_reads_files_needs_trust(tmp_path):
    import skops.io
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(TfidfVectorizer(), Ridge()).fit(["good day", "bad day"], [1, 0])
    skops.io.dump(model, tmp_path / "model.skops")
    loaded(tmp_path, trusted=False)
    skops.io.dump(model.set_params(tfidfvectorizer__input="filename"), tmp_path / "model.skops")
    with pytest.raises(BatchlineError, match=r"read the worker's files.*--trust-code"):
        loaded(tmp_path, trusted=False)


def test_skops_file_that_names_other_code_needs_trust(tmp_path):
    import skops.io
    from sklearn.preprocessing import FunctionTransformer

    skops.io.dump(FunctionTransformer(np.sort).fit([[1, 2]]), tmp_path / "model.skops")
    with pytest.raises(BatchlineError, match=r"numpy\.sort.*--trust-code"):
        loaded(tmp_path, trusted=False)
    assert_same(inspected(tmp_path).run({"x": [2, 1]})[0]["transformed"], [1.0, 2.0])


def test_joblib_text_pipeline_needs_trust(tmp_path):
    import joblib
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    texts = ["good day", "bad night", "good work", "bad luck"]
    model = make_pipeline(TfidfVectorizer(), LinearSVC()).fit(texts, [1, 0, 1, 0])
    joblib.dump(model, tmp_path / "model.joblib")
    with pytest.raises(BatchlineError, match="--trust-code"):
        loaded(tmp_path, trusted=False)
    rows = inspected(tmp_path).run({"x": "so good"}, {"x": "bad"})
    assert [row["label"] for row in rows] == [1, 0]


@pytest.mark.parametrize("objective", ["reg:squarederror", "multi:softmax"])
def test_xgboost_without_names_takes_a_row_or_declared_columns(table, tmp_path, objective):
    import xgboost

    frame, _, score = table
    matrix = frame[["age", "fare"]].to_numpy()
    kind = xgboost.XGBRegressor if objective.startswith("reg") else xgboost.XGBClassifier
    model = kind(n_estimators=5, objective=objective).fit(matrix, np.digitize(score, [0, 25]))
    model.save_model(tmp_path / "model.ubj")
    name, method = (
        ("prediction", "predict") if "reg" in objective else ("probabilities", "predict_proba")
    )
    expected = getattr(model, method)(matrix[:3])

    assert_same(
        [r[name] for r in inspected(tmp_path).run(*({"x": x} for x in matrix[:3]))], expected
    )
    columns = [tensor("age", "INT32"), tensor("fare", default="NaN")]
    named = inspected(tmp_path, {"signature": {"inputs": columns}})
    rows = rows_of(frame[:3][["fare", "age"]])
    assert_same([r[name] for r in named.run(*rows)], expected)


@pytest.mark.small
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("flavour", ["lightgbm", "xgboost"])
def test_booster_saved_by_mlflow_takes_both_spellings_of_a_name(tmp_path, flavour, signed):
    from mlflow.models import infer_signature

    since("mlflow", "3")
    frame, species = birds()
    signature = infer_signature(frame) if signed else None
    kind = {"lightgbm": "LGBMClassifier", "xgboost": "XGBClassifier"}[flavour]
    model = getattr(import_module(flavour), kind)(n_estimators=5, enable_categorical=True)
    model.fit(frame := categorical(frame), species == "gull")
    save = import_module(f"mlflow.{flavour}").save_model
    save(model, tmp_path / "saved", signature=signature, pip_requirements=[])

    with prepare([tmp_path / "saved"], parse_config(None)) as source:
        version = loaded(source.folder, to_data(source.config), trusted=False)
        for sent in (frame, frame.rename(columns={"body mass": "body_mass"})):
            assert_gives(version, sent, probabilities=model.predict_proba(frame))
        assert version.inspection.runs_alone == ""


@pytest.mark.parametrize("runtime", [None, "mlflow"])
@pytest.mark.parametrize("flavour", ["sklearn", "xgboost", "lightgbm"])
def test_mlflow_folder_gives_what_mlflow_gives(table, tmp_path, flavour, runtime):
    import mlflow.pyfunc
    from mlflow.models import infer_signature
    from sklearn.tree import DecisionTreeRegressor

    frame, _, score = table
    options = {"pip_requirements": []}
    if flavour == "sklearn":
        model = pipeline(DecisionTreeRegressor(max_depth=4))
        options["serialization_format"] = "cloudpickle"
    else:
        kind = {"lightgbm": "LGBMRegressor", "xgboost": "XGBRegressor"}[flavour]
        model, frame = getattr(import_module(flavour), kind)(n_estimators=5), frame[["age", "fare"]]
    signature = infer_signature(frame, model.fit(frame, score).predict(frame))
    save = import_module(f"mlflow.{flavour}").save_model
    save(model, str(tmp_path / "saved"), signature=signature, input_example=frame[:3], **options)
    if before("mlflow", "2.10"):
        # Its signatures could not say that a column has gaps.
        frame = frame.dropna()
    expected = mlflow.pyfunc.load_model(str(tmp_path / "saved")).predict(frame)

    assert_gives(imported(tmp_path / "saved", runtime), frame, prediction=expected)


def test_mlflow_python_function_gets_its_parameters(table, tmp_path):
    import mlflow.pyfunc
    from mlflow.models import infer_signature

    frame = table[0][["age", "port"]][:4]
    signature = infer_signature(frame, np.ones(4), {"rate": 0.5})
    folder = str(tmp_path / "saved")
    mlflow.pyfunc.save_model(folder, python_model=price(), signature=signature, pip_requirements=[])
    assert_gives(imported(tmp_path / "saved"), frame, prediction=frame["age"] * 0.5)


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_mlflow_does_not_run_another_releases_pickle_either(tmp_path, monkeypatch):
    import mlflow.sklearn
    from sklearn.linear_model import Ridge

    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "0.24.2")
        model = Ridge().fit([[1], [2]], [1, 2])
        options = {"serialization_format": "pickle", "pip_requirements": []}
        mlflow.sklearn.save_model(model, tmp_path / "saved", **options)
    with pytest.raises(BatchlineError, match=r"saved by scikit-learn 0\.24\.2"):
        loaded(tmp_path / "saved", {"runtime": "mlflow", "runtime_options": {"file": "MLmodel"}})


@pytest.mark.small
def test_mlflow_python_function_runs_as_code_with_its_parameters(stack, table, tmp_path):
    import mlflow.pyfunc
    from mlflow.models import infer_signature

    frame = table[0][["age", "port"]][:4]
    signature = infer_signature(frame, np.ones(4), {"rate": 0.5})
    mlflow.pyfunc.save_model(
        tmp_path / "saved", python_model=price(), signature=signature, pip_requirements=[]
    )
    assert "--trust-code" in stack.cli("register", "price", tmp_path / "saved", check=False).stderr
    ref = stack.register("price", tmp_path / "saved", trust_code=True)

    assert_same(served(stack, ref, rows_of(frame))["prediction"], frame["age"] * 0.5)
    reply = stack.predict(ref, {"age": 3, "port": "cork"}, parameters={"rate": 2}).json()
    assert reply["results"][0]["outputs"] == {"prediction": 6.0}
    assert "across_keys" in version_of(stack, ref)["keys_apart"]


def trips(zone=None):
    import pandas

    when = pandas.date_range("2024-03-20", periods=12, freq="37h", tz=zone)
    frame = pandas.DataFrame({"when": when, "bags": [1.0, 2, 3] * 4, "port": ["cork", "brest"] * 6})
    return frame.mask(np.eye(12, 3, -2, dtype=bool))


def as_json(frame):
    return rows_of(frame.assign(when=frame["when"].map(lambda time: time.isoformat())))


def arrival():
    import mlflow.pyfunc

    class Arrival(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            when, port = model_input["when"], model_input["port"].fillna("?")
            hour = when.dt.hour.fillna(-1) + port.str.len() + model_input["bags"].fillna(0)
            return model_input.assign(hour=hour, next=when + np.timedelta64(1, "D"))[
                ["hour", "next"]
            ]

    return Arrival()


@pytest.mark.small
@pytest.mark.parametrize("gaps", [True, False], ids=["example with gaps", "example without"])
def test_mlflow_python_function_takes_and_gives_datetimes(tmp_path, gaps):
    import mlflow.pyfunc
    from mlflow.models import infer_signature

    since("mlflow", "3")
    frame = trips()
    expected = arrival().predict(None, frame)
    shown = frame if gaps else frame.dropna()
    mlflow.pyfunc.save_model(
        tmp_path / "saved",
        python_model=arrival(),
        signature=infer_signature(shown, expected.dropna()),
        input_example=shown,
        pip_requirements=[],
    )
    version = imported(tmp_path / "saved")

    following = [time.isoformat() for time in expected["next"]]
    rows = version.run(*as_json(frame), as_json(frame)[0] | {"bags": True})
    assert [row["hour"] for row in rows] == [*expected["hour"], expected["hour"][0]]
    assert [row["next"] for row in rows[:-1]] == following
    assert "no zone" in str(refusal(version, as_json(trips("Asia/Tokyo"))[0]))


def hours(frame):
    return frame[["bags"]].assign(hour=frame["when"].dt.hour)


@pytest.mark.parametrize("runtime", [None, "mlflow"])
@pytest.mark.parametrize("zone", [None, "Europe/Zurich"])
def test_mlflow_pipeline_reads_the_hour_in_the_zone_that_was_sent(tmp_path, zone, runtime):
    import mlflow.sklearn
    from mlflow.models import infer_signature
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    since("mlflow", "3")
    frame = trips(zone)
    model = make_pipeline(FunctionTransformer(hours), SimpleImputer(), Ridge()).fit(
        frame, range(12)
    )
    mlflow.sklearn.save_model(
        model,
        tmp_path / "saved",
        signature=infer_signature(frame),
        input_example=frame,
        serialization_format="cloudpickle",
        pip_requirements=[],
    )
    rows = imported(tmp_path / "saved", runtime).run(*as_json(frame))
    assert_same([row["prediction"] for row in rows], model.predict(frame))
