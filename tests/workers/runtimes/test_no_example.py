"""With no example, a version takes the data that it was trained on, or asks for an example."""

import gc

import numpy as np
import pandas
import pytest
from sklearn import preprocessing
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer as by_column
from sklearn.ensemble import BaggingRegressor
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import CategoricalNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer as Own
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

from batchline.core.errors import BatchlineError
from tests.support.inspected import loaded
from tests.workers.runtimes.frames import pickled, since
from tests.workers.runtimes.served import assert_same
from workers.runtimes.tabular import guesses

RANDOM = np.random.default_rng(0)
DAYS = pandas.Timestamp("2020-01-01") + pandas.to_timedelta(RANDOM.integers(0, 900, 40), "D")
TABLE = pandas.DataFrame(
    {
        "town": RANDOM.choice(["Bern", "Genève", "NA"], 40),
        "price": RANDOM.uniform(1000, 9000, 40),
        "year": RANDOM.integers(1990, 2020, 40),
        "rooms": RANDOM.integers(0, 2, 40),
        "lift": RANDOM.random(40) < 0.5,
        "listed": DAYS,
        "sold": DAYS + pandas.to_timedelta(RANDOM.integers(1, 99, 40), "D"),
        "seen": DAYS.tz_localize("UTC"),
        "written": DAYS.strftime("%Y-%m-%d"),
        "month": pandas.to_datetime(DAYS.strftime("%Y-01-01")),
        "remark": RANDOM.choice(["Quiet street", "near the lake", "needs work"], 40),
        "fee": RANDOM.choice(["12.5", " ", "80"], 40),
        "kept": pandas.Series(RANDOM.choice(["new", "old", None], 40), dtype=object),
    }
)
TABLE["band"] = pandas.cut(TABLE["price"], [0, 4000, 9000])
TABLE["grade"] = TABLE["town"].astype("category")
TABLE["numeral"] = TABLE["price"].round(1).astype(str)
TARGET = RANDOM.random(40)


def encoding(*names, **options):
    return by_column((OneHotEncoder(**options), list(names)), remainder=StandardScaler())


def dates(frame):
    days = (frame["sold"] - frame["listed"]).dt.days
    return frame.drop(columns=["sold", "listed"]).assign(
        days=days, day=frame["listed"].dt.dayofweek
    )


def each_date(frame):
    made = frame.copy()
    for name in ("listed", "sold", "month"):
        made[name] = made[name].dt.dayofyear
    return made


def local_hour(frame):
    return frame["seen"].dt.tz_convert("Asia/Tokyo").dt.day.to_frame()


def parsed(frame):
    return pandas.to_datetime(frame["written"]).dt.dayofweek.to_frame()


def with_ratio(frame):
    return frame.assign(each=frame["price"] / (frame["rooms"] + 1))


def log_age(frame):
    return np.log(frame[["year"]] - 1900)


def dummies(frame):
    names = ["price", "town_Bern", "town_Genève", "town_NA"]
    return pandas.get_dummies(frame).reindex(columns=names, fill_value=0)


def lengths(frame):
    return frame["remark"].str.len().to_frame()


def lowered(texts):
    return texts.str.lower()


def coerced(frame):
    return frame.assign(fee=pandas.to_numeric(frame["fee"], errors="coerce"))


def as_text(frame):
    return frame.astype(str)


def is_bern(frame):
    return frame.assign(town=frame["town"] == "Bern")


def codes(frame):
    return frame["grade"].cat.codes.to_frame()


def floats(frame):
    return frame.astype(float)


def seconds(frame):
    return frame.assign(listed=frame["listed"].astype("int64") // 10**6)


def flags(frame):
    return frame.astype(int)


class Picker(TransformerMixin, BaseEstimator):
    def fit(self, frame, target=None):
        return self

    def transform(self, frame):
        return frame[["price"]]


# The columns of each model, and its steps.
SERVED = {
    "Box-Cox of a shifted range": ("price year", lambda: [
        MinMaxScaler((1, 2)), preprocessing.PowerTransformer("box-cox")]),
    "a logarithm of own code": ("year town", lambda: [Own(log_age)]),
    "splines that do not extrapolate": ("year", lambda: [
        preprocessing.SplineTransformer(extrapolation="error")]),
    "an encoder after own code": ("town price rooms lift", lambda: [
        Own(with_ratio), encoding("town", "lift")]),
    "a lenient encoder after own code": ("town price rooms year", lambda: [
        Own(with_ratio), encoding("town", "year", handle_unknown="ignore")]),
    "differences of dates": ("town listed sold price", lambda: [Own(dates), encoding("town")]),
    "dates in a loop": ("listed price sold month", lambda: [Own(each_date)]),
    "a time in a zone": ("seen", lambda: [Own(local_hour)]),
    "dates as text": ("written price", lambda: [
        by_column((Own(parsed), ["written"]), remainder="passthrough")]),
    "encoded dates and bins": ("month band", lambda: [
        by_column((OneHotEncoder(), ["month"]), (OneHotEncoder(), ["band"]))]),
    "text that is cast to numbers": ("numeral year", lambda: [Own(floats)]),
    "booleans that are cast to numbers": ("lift rooms", lambda: [Own(flags)]),
    "get_dummies": ("town price", lambda: [Own(dummies)]),
    "text among columns": ("remark price", lambda: [
        by_column((TfidfVectorizer(), "remark"), (Own(lengths), ["remark"]),
                  remainder="passthrough")]),
    "a target encoder": ("town price", lambda: [
        by_column((preprocessing.TargetEncoder(cv=2), ["town"]), remainder="passthrough")]),
    "None past an imputer": ("kept", lambda: [
        SimpleImputer(strategy="constant", fill_value="?"), OneHotEncoder()]),
}  # fmt: skip
ASKED = {
    "text that is made numbers": ("fee price", lambda: [Own(coerced), SimpleImputer()]),
    "numbers that are made text": ("year", lambda: [Own(as_text), OneHotEncoder()]),
    "dates that are made integers": ("listed price", lambda: [Own(seconds)]),
    "a comparison": ("town price", lambda: [Own(is_bern)]),
    "codes of categories": ("grade", lambda: [Own(codes)]),
    "a class that records no columns": ("town price", lambda: [Picker()]),
}


def rows_of(frame):
    plain = (bool, int, float, str, type(None))
    records = frame.rename(columns=str).astype(object).to_numpy().tolist()
    names = list(map(str, frame.columns))
    return [
        {n: v if isinstance(v, plain) else str(v) for n, v in zip(names, row, strict=True)}
        for row in records
    ]


def assert_serves(model, folder, rows, data):
    served = loaded(pickled(model, folder)).run(*rows)
    assert [row for row in served if not isinstance(row, dict)] == []
    assert_same([row.get("prediction", row.get("label")) for row in served], model.predict(data))


@pytest.mark.parametrize("kind", SERVED)
def test_ordinary_pipeline_takes_its_training_data(tmp_path, kind):
    since("sklearn", "1.3")
    names, steps = SERVED[kind]
    frame = TABLE[names.split()]
    model = make_pipeline(*steps(), Ridge()).fit(frame, TARGET)
    assert_serves(model, tmp_path, rows_of(frame), frame)


@pytest.mark.parametrize("kind", ASKED)
def test_column_in_doubt_asks_for_an_example(tmp_path, kind):
    since("sklearn", "1.3")
    names, steps = ASKED[kind]
    model = make_pipeline(*steps(), Ridge()).fit(TABLE[names.split()], TARGET)
    with pytest.raises(BatchlineError, match="give an example"):
        loaded(pickled(model, tmp_path))


def test_example_in_the_config_settles_the_doubt(tmp_path):
    since("sklearn", "1.3")
    frame = TABLE[["fee", "price"]]
    model = make_pipeline(Own(coerced), SimpleImputer(), Ridge()).fit(frame, TARGET)
    version = loaded(pickled(model, tmp_path), {"examples": [{"inputs": rows_of(frame)[0]}]})
    assert_same([row["prediction"] for row in version.run(*rows_of(frame))], model.predict(frame))


def test_declared_columns_reach_a_class_that_records_none_as_a_frame(tmp_path):
    frame = TABLE[["town", "price"]]
    model = make_pipeline(Picker(), Ridge()).fit(frame, TARGET)
    inputs = [{"name": "town", "datatype": "STRING"}, {"name": "price", "datatype": "FP64"}]
    signature = {"inputs": [spec | {"shape": []} for spec in inputs]}
    version = loaded(pickled(model, tmp_path), {"signature": signature})
    assert_same([row["prediction"] for row in version.run(*rows_of(frame))], model.predict(frame))


def test_array_with_text_takes_an_input_a_column(tmp_path):
    frame = TABLE[["price", "town"]].set_axis([0, 1], axis=1)
    model = make_pipeline(encoding(1, handle_unknown="ignore"), Ridge()).fit(frame, TARGET)
    assert_serves(model, tmp_path, rows_of(frame), frame)


def test_row_of_numbers_that_dummy_ones_do_not_suit(tmp_path):
    since("sklearn", "1.3")
    data = TABLE[["price", "year"]].to_numpy()
    steps = MinMaxScaler((1, 2)), preprocessing.PowerTransformer("box-cox"), Ridge()
    model = make_pipeline(*steps).fit(data, TARGET)
    assert_serves(model, tmp_path, [{"x": row} for row in data], data)


def test_codes_with_few_values(tmp_path):
    frame = TABLE[["rooms"]] * 0
    assert_serves(CategoricalNB().fit(frame, TABLE["year"]), tmp_path, rows_of(frame), frame)


def test_pipeline_inside_an_ensemble_is_not_taken_for_numbers(tmp_path):
    since("sklearn", "1.3")
    inner = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge())
    model = BaggingRegressor(inner, 2).fit(TABLE[["town"]], TARGET)
    assert_serves(model, tmp_path, rows_of(TABLE[["town"]]), TABLE[["town"]])


def test_dicts(tmp_path):
    rows = rows_of(TABLE[["town", "price", "lift"]])
    assert_serves(make_pipeline(DictVectorizer(), Ridge()).fit(rows, TARGET), tmp_path, rows, rows)


@pytest.mark.parametrize("first", ["own code", "a union"])
def test_texts_that_pass_another_step_first(tmp_path, first):
    steps = {
        "own code": [Own(lowered), CountVectorizer()],
        "a union": [make_union(CountVectorizer(), TfidfVectorizer(analyzer="char"))],
    }[first]
    texts = TABLE["remark"]
    model = make_pipeline(*steps, Ridge()).fit(texts, TARGET)
    assert_serves(model, tmp_path, [{"x": text} for text in texts], texts)


def test_code_that_the_collector_runs_does_not_count_as_the_models_progress():
    def fails(row):
        cycles = [[] for _ in range(5000)]
        raise ValueError(len(cycles))

    def noisy(phase, info):
        return phase

    search = guesses.RowSearch(fails, {"x": [guesses.TEXT]})
    quiet = search._progress(search.row)[0]
    gc.callbacks.append(noisy)
    try:
        assert search._progress(search.row)[0] == quiet
    finally:
        gc.callbacks.remove(noisy)
