"""How an inspection uses a training sample: for the signature, and to prove the answers."""

import joblib
import msgspec
import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from batchline.client.example.files import sample_file
from batchline.client.example.sampling import sample_example
from batchline.client.saving import SavedModel
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import BadRequest, InvalidConfig, InvalidInput
from tests.support import models
from tests.support.inspected import loaded
from workers.lifecycle.proof.answers import take_answers
from workers.lifecycle.proof.comparison import Comparison

SECRET = "Quenby-Marsh"


def hours(frame):
    return frame["seen at"].dt.hour.to_frame()


def months_of_texts(frame):
    return frame["seen at"].str[5:7].astype(int).to_frame()


def codes(frame):
    return frame["größe"].cat.codes.to_frame()


@pytest.fixture(scope="module")
def visits():
    random, count = np.random.default_rng(0), 200
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 8000, count), "h")
    frame = pd.DataFrame(
        {
            "name": [f"{SECRET} {at}" for at in range(count)],
            "zip": random.choice(["01234", "8001", "3000"], count),
            "floor": random.choice(["1", "2"], count),
            "größe": pd.Categorical(random.choice(["S", "M", "L"], count), ["S", "M", "L"], True),
            "visits": pd.array(random.integers(0, 9, count), "Int64"),
            "seen at": times.tz_localize("UTC").tz_convert("Asia/Kolkata"),
            "label": random.integers(0, 2, count),
        }
    )
    frame.loc[77, "visits"] = pd.NA
    return frame


def fitted(frame, *steps):
    columns = make_column_transformer(
        (OneHotEncoder(), ["zip", "floor"]), (SimpleImputer(), ["visits"]), *steps
    )
    return make_pipeline(columns, LogisticRegression()).fit(
        frame.drop(columns="label"), frame.label
    )


def saved(folder, model):
    joblib.dump(model, folder / "model.joblib")
    return folder


def answered(example, model):
    """The sample with the model's answers, and with every column of the example."""

    def answer(rows):
        if hasattr(model, "feature_names_in_"):
            rows = rows[model.feature_names_in_] if hasattr(rows, "columns") else rows
        if not hasattr(model, "predict_proba"):
            return {"prediction": model.predict(rows)}
        return {"label": model.predict(rows), "probabilities": model.predict_proba(rows)}

    return sample_example(example, SavedModel(VersionConfig(), answer), True)


def inputs_of(version):
    return {spec.name: spec for spec in version.version.signature.inputs}


@pytest.fixture(scope="module")
def trained(visits, tmp_path_factory):
    steps = (FunctionTransformer(hours), ["seen at"]), (FunctionTransformer(codes), ["größe"])
    model = fitted(visits, *steps)
    return saved(tmp_path_factory.mktemp("trained"), model), answered(visits, model), model


def test_columns_reach_the_model_with_their_dtypes_and_others_are_dropped(trained, visits):
    folder, sample, model = trained
    version = loaded(folder, sample=sample)
    inputs = inputs_of(version)
    assert list(inputs) == list(model.feature_names_in_)
    assert inputs["name"].ignored
    assert (inputs["größe"].categories, inputs["größe"].ordered) == (("S", "M", "L"), True)
    assert (inputs["visits"].datatype, inputs["visits"].nullable) == ("INT64", True)
    assert not version.inspection.runs_alone
    row = visits.iloc[[5]]
    item = row.drop(columns="label").astype({"seen at": str}).to_dict("records")[0]
    item["seen at"] = row["seen at"].iloc[0].tz_convert("UTC").isoformat()
    (served,) = version.run(item)
    assert served["probabilities"] == pytest.approx(
        model.predict_proba(row.drop(columns="label"))[0]
    )
    assert [row.position for row in version.sample.rows] == [row.position for row in sample.rows]
    assert not {"name", "label"} & {*version.sample.profiles, *version.sample.rows[0].cells}
    assert SECRET.encode() not in msgspec.json.encode([version.version, version.sample])


def test_another_answer_fails_the_version_and_names_the_row_and_the_output(trained):
    folder, sample, _ = trained
    *rows, last = sample.rows
    likely = [last.answer["probabilities"][0] + 0.001, last.answer["probabilities"][1] - 0.001]
    wrong = replace(sample, rows=(*rows, replace(last, answer={"probabilities": likely})))
    with pytest.raises(
        InvalidConfig, match=f"^example, row {last.position}, output 'probabilities'"
    ):
        loaded(folder, sample=wrong)
    assert loaded(folder, {"varying_outputs": ["probabilities"]}, sample=wrong).sample.rows


def test_declared_inputs_win_but_may_not_refuse_the_training_rows(trained):
    folder, sample, _ = trained
    inputs = [
        models.tensor("zip", "STRING"),
        models.tensor("floor", "STRING"),
        models.tensor("size", "STRING", tensor="größe"),
        models.tensor("seen at", "DATETIME"),
        count := models.tensor("visits", "FP64", max=100),
    ]
    declared = inputs_of(loaded(folder, {"signature": {"inputs": inputs}}, sample=sample))
    assert (declared["visits"].datatype, declared["visits"].max) == ("FP64", 100)
    assert (declared["size"].categories, declared["seen at"].zone) == (
        ("S", "M", "L"),
        "Asia/Kolkata",
    )
    count["max"] = 7
    with pytest.raises(
        InvalidConfig, match=r"row \d+: the server refuses it: visits: 8.0 is above"
    ):
        loaded(folder, {"signature": {"inputs": inputs}}, sample=sample)


def test_an_example_that_lacks_a_column_is_refused_by_name(trained, visits):
    with pytest.raises(InvalidConfig, match=r"example: the model takes zip, and the example has"):
        loaded(trained[0], sample=sample_example(visits.drop(columns="zip"), None, True))


def test_a_parquet_file_gives_the_sample_that_its_frame_does(visits, tmp_path):
    visits.set_axis(visits.index * 2 + visits.label).to_parquet(tmp_path / "visits.parquet")
    from_file = sample_file(tmp_path / "visits.parquet")
    from_frame = sample_example(visits, None, True)
    columns = tuple(replace(column, categories_dtype=None) for column in from_frame.columns)
    assert from_file == replace(from_frame, columns=columns)


@pytest.mark.parametrize(("reader", "datatype"), [(hours, "DATETIME"), (months_of_texts, "STRING")])
def test_the_models_own_record_fills_in_what_a_csv_loses(visits, tmp_path, reader, datatype):
    frame = visits.astype({"seen at": str}) if datatype == "STRING" else visits
    model = fitted(frame, (FunctionTransformer(reader), ["seen at"]))
    frame.to_csv(tmp_path / "visits.csv")
    sample = sample_file(tmp_path / "visits.csv")
    (tmp_path / "model").mkdir()
    version = loaded(saved(tmp_path / "model", model), sample=sample)
    datatypes = {name: spec.datatype for name, spec in inputs_of(version).items()}
    assert [datatypes[name] for name in ("zip", "floor", "seen at")] == [
        "STRING",
        "STRING",
        datatype,
    ]
    rows = version.sample.rows
    served = [outputs["probabilities"] for outputs in version.run(*(row.cells for row in rows))]
    own = model.predict_proba(frame.drop(columns="label").iloc[[row.position for row in rows]])
    assert np.allclose(served, own)


def test_a_file_that_cannot_be_read_is_refused(tmp_path):
    (tmp_path / "train.parquet").write_text("a,b\n1,2\n")
    with pytest.raises(BadRequest, match=r"^example: cannot read the file as parquet"):
        sample_file(tmp_path / "train.parquet")


NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 4)), columns=[*"dcba"])


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    ("training", "example", "inputs"),
    [
        (NUMBERS.to_numpy(), NUMBERS.to_numpy("float32"), {"x": "FP32"}),
        (NUMBERS.to_numpy(), [[1, 2, 3, 4], [0, 1, 0, 1]], {"x": "FP64"}),
        (NUMBERS.to_numpy(), pd.DataFrame(NUMBERS.to_numpy()), {"x": "FP64"}),
        (NUMBERS.to_numpy(), NUMBERS, dict.fromkeys("dcba", "FP64")),
        (NUMBERS, NUMBERS.to_numpy(), {"x": "FP64"}),
    ],
)
def test_arrays_and_frames_stand_in_for_each_other(tmp_path, training, example, inputs):
    model = Ridge().fit(training, NUMBERS @ [1, 2, 3, 4])
    version = loaded(saved(tmp_path, model), sample=answered(example, model))
    assert {name: spec.datatype for name, spec in inputs_of(version).items()} == inputs
    assert version.sample.rows
    assert all(row.answer for row in version.sample.rows)


def test_rows_with_gaps_that_the_model_never_took_are_left_out(tmp_path):
    folder = saved(tmp_path, Ridge().fit(NUMBERS, NUMBERS.a))
    raw = NUMBERS.assign(a=NUMBERS.a.mask(NUMBERS.index == 7))
    version = loaded(folder, sample=sample_example(raw, None, True))
    assert 7 not in [row.position for row in version.sample.rows]
    assert not inputs_of(version)["a"].nullable
    assert (
        "The model refuses some of the example's rows that have gaps." in version.inspection.notes
    )


@pytest.mark.parametrize(
    ("kind", "name"), [(list, "x"), (lambda t: pd.Series(t, name="review"), "review")]
)
def test_texts_are_an_example_for_a_vectorizer(tmp_path, kind, name):
    texts = ["very good", "bad", "très bon", "not good"]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 0, 1, 0])
    version = loaded(saved(tmp_path, model), sample=answered(kind(texts), model))
    assert list(inputs_of(version)) == [name]
    assert len(version.sample.rows) == 4


def test_a_table_names_the_elements_of_a_graphs_vector(tmp_path):
    sample = sample_example(NUMBERS.assign(species="setosa"), None, True)
    version = loaded(models.linear_onnx(tmp_path), sample=sample)
    (spec,) = version.version.signature.inputs
    assert (spec.datatype, spec.columns) == ("FP32", tuple("dcba"))
    assert list(version.sample.profiles) == [*"dcba"]
    with pytest.raises(
        InvalidConfig, match=r"takes x \(FP32 of shape \[4\]\), and the example has"
    ):
        loaded(tmp_path, sample=sample_example(NUMBERS.assign(label=1), None, True))


@pytest.mark.parametrize("keep_rows", [True, False])
def test_a_python_model_takes_the_examples_columns(tmp_path, keep_rows):
    folder = models.python_model(tmp_path, 'return {"y": inputs["a"] * 2}')
    version = loaded(folder, sample=sample_example(NUMBERS[["a"]], None, keep_rows))
    assert version.run({"a": 1.5}) == [{"y": 3}]


def test_what_the_trials_find_quotes_no_training_row(tmp_path):
    folder = models.python_model(tmp_path, 'return {"y": np.roll(x, 1)}')
    version = loaded(folder, sample=sample_example([f"{SECRET} {n}" for n in range(9)], None, True))
    assert "its rows affect each other" in version.inspection.runs_alone
    assert SECRET.encode() not in msgspec.json.encode(version.version)


def test_an_empty_column_of_a_short_example_takes_its_type_from_the_model(visits, tmp_path):
    steps = SimpleImputer(strategy="most_frequent"), OneHotEncoder(), LogisticRegression()
    frame = visits[["zip", "floor"]]
    model = make_pipeline(*steps).fit(frame, visits.label)
    version = loaded(saved(tmp_path, model), sample=answered(frame[:2].assign(zip=np.nan), model))
    (served,) = version.run(frame.iloc[0].to_dict())
    assert served["probabilities"] == pytest.approx(model.predict_proba(frame[:1])[0])


def test_the_rows_are_in_the_proof_whose_findings_quote_none_of_them(tmp_path):
    folder = models.python_model(tmp_path)
    version = loaded(folder, sample=sample_example([f"{SECRET} {n}" for n in range(2)], None, True))
    recorded = take_answers(version.executor(), 1e-4, version.sample)
    assert {item.tensors["x"][0] for item in recorded.items} == {f"{SECRET} 0", f"{SECRET} 1"}
    now = [recorded.outputs[1], f"it cannot take {SECRET}"]
    found = Comparison(1e-4, private=True).differences(recorded, now)
    assert [each.text for each in found] == ["'y' differs", "an item fails"]


def name_codes(frame):
    return frame["name"].cat.codes.to_frame()


def halved(frame):
    return frame // 2 + frame.dtypes.map(lambda dtype: dtype.itemsize)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_no_id_that_an_encoder_knows_is_public(visits, tmp_path, dtype):
    frame = visits[["name", "zip"]].astype(dtype)
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(frame, visits.label)
    version = loaded(saved(tmp_path, model), sample=answered(frame, model))
    assert SECRET.encode() not in msgspec.json.encode(version.version)
    assert version.config.examples
    served = version.run(*frame.to_dict("records"))
    assert [row["prediction"] for row in served] == pytest.approx(model.predict(frame))


@pytest.mark.heavy
@pytest.mark.parametrize("with_example", [True, False])
def test_no_id_that_a_booster_knows_is_public(visits, tmp_path, with_example):
    xgboost = pytest.importorskip("xgboost", "3.1")
    frame = visits[["name", "zip"]].astype("category")
    model = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1)
    model.fit(frame, visits.label).save_model(tmp_path / "model.ubj")
    version = loaded(tmp_path, sample=answered(frame, model) if with_example else None)
    assert SECRET.encode() not in msgspec.json.encode(version.version)
    assert version.config.examples[0].inputs == {"name": None, "zip": "01234"}
    assert inputs_of(version)["zip"].categories == ("01234", "3000", "8001")
    *served, refused = version.run(*frame.to_dict("records"), {"name": "new", "zip": "3000"})
    assert [row["prediction"] for row in served] == pytest.approx(model.predict(frame))
    assert isinstance(refused, InvalidInput)
    assert SECRET not in str(refused)


def test_ids_stay_in_the_signature_if_the_model_reads_their_codes(visits, tmp_path):
    frame = visits[["name"]].astype("category")
    model = make_pipeline(FunctionTransformer(name_codes), Ridge()).fit(frame, visits.label)
    version = loaded(saved(tmp_path, model), sample=sample_example(frame, None, True))
    served = version.run(*frame[-3:].to_dict("records"))
    assert [row["prediction"] for row in served] == pytest.approx(model.predict(frame[-3:]))


@pytest.mark.parametrize(("narrow", "wide"), [("int8", "int64"), ("UInt8", "Int64")])
def test_an_integer_need_not_fit_the_width_of_training(tmp_path, narrow, wide):
    frame = pd.DataFrame({"seats": range(100)}, dtype=narrow)
    model = make_pipeline(FunctionTransformer(halved), Ridge()).fit(frame, frame.seats)
    version = loaded(saved(tmp_path, model), sample=answered(frame, model))
    served = version.run({"seats": 300}, {"seats": 7}, {"seats": -200})
    own = [
        pd.DataFrame({"seats": [n]}, dtype=d) for n, d in ((300, wide), (7, narrow), (-200, wide))
    ]
    assert [row["prediction"] for row in served] == pytest.approx(
        [model.predict(o)[0] for o in own]
    )


@pytest.mark.parametrize("trained_on", ["c", ""])
def test_an_empty_text_is_missing_unless_training_had_it(tmp_path, trained_on):
    frame = pd.DataFrame({"plan": ["a", "a", "b", trained_on]})
    steps = SimpleImputer(strategy="most_frequent"), OneHotEncoder(), Ridge()
    model = make_pipeline(*steps).fit(frame, [1, 1, 2, 5])
    version = loaded(saved(tmp_path, model), sample=answered(frame, model))
    served = [row["prediction"] for row in version.run({"plan": ""}, {"plan": None})]
    own = model.predict(pd.DataFrame({"plan": [trained_on and np.nan, np.nan]}, dtype=object))
    assert served == pytest.approx(own)


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"), [(1e-8, 0, float), (1, 1.7e9, float), (0.01, 1, "float16")]
)
def test_the_proof_can_fail_whatever_the_size_of_the_answers(tmp_path, scale, offset, dtype):
    frame = NUMBERS.astype(dtype)
    model, other = (Ridge().fit(frame, NUMBERS[name] * scale + offset) for name in "ab")
    folder = saved(tmp_path, model)
    assert loaded(folder, sample=answered(frame, model)).sample.rows
    with pytest.raises(InvalidConfig, match="the server's answer is not the model's own"):
        loaded(folder, sample=answered(frame, other))


def test_times_declared_in_another_unit_get_the_examples_zone_and_a_proof(visits, tmp_path):
    frame = visits[["seen at"]]
    model = make_pipeline(FunctionTransformer(hours), Ridge()).fit(frame, hours(frame)["seen at"])
    inputs = [models.tensor("seen at", "DATETIME", dtype="datetime64[s]")]
    config = {"signature": {"inputs": inputs}}
    version = loaded(saved(tmp_path, model), config, sample=answered(frame, model))
    (served,) = version.run({"seen at": "2024-03-01T00:00:00Z"})
    assert served["prediction"] == pytest.approx(5, abs=0.01)
    recorded = take_answers(version.executor(), 1e-4, version.sample)
    times = {item.tensors["seen at"][0] for item in recorded.items}
    assert {row.cells["seen at"] for row in version.sample.rows} & times


def test_a_vector_takes_the_booleans_that_the_example_has_among_its_columns(tmp_path):
    sample = sample_example(NUMBERS.assign(a=NUMBERS.a > 0), None, True)
    version = loaded(models.linear_onnx(tmp_path), sample=sample)
    as_boolean, as_number = version.run({"x": [0.5, 2, 3, True]}, {"x": [0.5, 2, 3, 1]})
    np.testing.assert_equal(as_boolean, as_number)
