"""A declared column reaches the model with the dtype that it was trained on."""

import datetime

import numpy as np
import pandas
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from batchline.core.config.version_config import STACK, parse_config
from batchline.core.data.batchifiers import make_batchifier
from batchline.core.data.checks import check_rows
from batchline.core.errors import BatchlineError, InvalidInput
from tests.support.inspected import loaded
from tests.support.models import tensor
from tests.workers.runtimes.frames import pickled, refusal, since
from tests.workers.runtimes.served import assert_same
from workers.runtimes.tabular.frames import Frames

S = pandas.Series
TIMES = ["2024-03-01T10:00:00.000000001", None, "1999-12-31T00:00:00.000000000"]
IN_ZURICH = S(pandas.to_datetime(["2024-07-01 12:00", None, "2024-01-01 12:00"])).dt.tz_localize(
    "Europe/Zurich"
)
# Each column as it was in training, its datatype and other fields, and what a caller sends.
COLUMNS = {
    "int32": (S([1, 2], dtype="int32"), "INT32", {}, [1, 2]),
    "Int64": (S([2**62 + 1, None, 3], dtype="Int64"), "INT64", {}, [2**62 + 1, None, 3]),
    "float32": (S([0.1, None], dtype="float32"), "FP32", {}, [0.1, ""]),
    "Float64": (S([0.1, None], dtype="Float64"), "FP64", {}, [0.1, "NaN"]),
    "bool": (S([True, False]), "BOOL", {}, [True, False]),
    "boolean": (S([True, None], dtype="boolean"), "BOOL", {}, [True, None]),
    "booleans as objects": (S([True, np.nan]), "BOOL", {}, [True, None]),
    "text": (S(["é", np.nan]), "STRING", {}, ["é", None]),
    "string": (S(["é", None], dtype="string"), "STRING", {}, ["é", None]),
    "None": (S(["é", None], dtype=object), "STRING", {"none_is_missing": True}, ["é", "NaN"]),
    "ordered": (
        S(pandas.Categorical(["süß", None, "bitter"], ["süß", "salzig", "bitter"], True)),
        "STRING",
        {"categories": ["süß", "salzig", "bitter"], "ordered": True},
        ["süß", None, "bitter"],
    ),
    "numeric categories": (
        S(pandas.Categorical([30, None, 10], [30, 20, 10])),
        "INT64",
        {"categories": [30, 20, 10], "categories_dtype": "int64"},
        [30, None, 10],
    ),
    "bins": (
        pandas.cut(S([7, np.nan, 1]), [0, 2.5, np.inf]),
        "STRING",
        {"categories": ["(0.0, 2.5]", "(2.5, inf]"], "ordered": True}
        | {"categories_dtype": "interval[float64, right]"},
        ["(2.5, inf]", None, "(0.0, 2.5]"],
    ),
    "nanoseconds": (S(np.array(TIMES, "datetime64[ns]")), "DATETIME", {}, TIMES),
    "in a zone": (
        IN_ZURICH,
        "DATETIME",
        {"dtype": f"datetime64[{getattr(IN_ZURICH.dtype, 'unit', 'ns')}]", "zone": "Europe/Zurich"},
        ["2024-07-01T10:00:00Z", None, "2024-01-01T12:00"],
    ),
    "date": (
        S([datetime.date(1500, 3, 1), None]),
        "DATETIME",
        {"dtype": "date"},
        ["1500-03-01", ""],
    ),
    "time": (S([datetime.time(9, 30), np.nan]), "STRING", {"dtype": "time"}, ["09:30", None]),
    "duration": (
        S(pandas.to_timedelta(["26h", None, "-1ns"])),
        "STRING",
        {},
        ["P1DT2H", None, "-1 days +23:59:59.999999999"],
    ),
    "period": (S(["2024-03", None], dtype="period[M]"), "STRING", {}, ["2024-03", None]),
}


def built(spec, cells):
    """The column that each cell reaches the model in, when all share a batch."""
    signature = parse_config({"signature": {"inputs": [spec]}}).signature
    items = check_rows(signature, [{"c": cell} for cell in cells])
    assert not items.errors
    inputs = make_batchifier(STACK, signature, takes_gaps=True).batchify(items.blocks)
    frames = Frames(signature.inputs)

    def call(part):
        frame = frames.frame(part, ["c"])
        return {"c": [frame["c"][at : at + 1] for at in range(len(frame))]}

    order = np.argsort([index for block in items.blocks for index in block.indexes])
    columns = frames.in_groups(call, inputs)["c"]
    return [columns[at].reset_index(drop=True) for at in order]


@pytest.mark.parametrize("kind", COLUMNS)
def test_column_is_what_it_was_in_training(kind):
    trained, datatype, fields, cells = COLUMNS[kind]
    spec = tensor("c", datatype, nullable=True) | {"dtype": str(trained.dtype)} | fields
    for at, column in enumerate(built(spec, cells)):
        expected = trained[at : at + 1].reset_index(drop=True)
        pandas.testing.assert_series_equal(column, expected, check_names=False, check_exact=True)
        assert type(column[0]) is type(expected[0])


def test_gap_does_not_turn_its_neighbours_integers_into_floats():
    spec = tensor("c", "INT64", nullable=True, dtype="int64")
    large, gap = built(spec, [2**62 + 1, None])
    assert (large.dtype, large[0], gap.isna()[0]) == ("int64", 2**62 + 1, True)


def test_with_no_zone_on_record_each_time_keeps_its_own():
    sent = [
        "2024-03-01T10:00:00+02:00",
        "2024-03-01T10:00:00",
        "2024-03-01T10:00:00.000000001-05:00",
    ]
    assert [column[0].isoformat() for column in built(tensor("c", "DATETIME"), sent)] == sent


@pytest.mark.parametrize(
    ("fields", "cell", "message"),
    [
        ({"datatype": "DATETIME", "zone": "Europe/Zurich"}, "2024-10-27T02:30", "give its offset"),
        ({"datatype": "DATETIME", "dtype": "datetime64[ns]"}, "9999-12-31", "takes times from"),
        ({"dtype": "timedelta64[ns]"}, "5", "expected a duration"),
        ({"dtype": "timedelta64[ns]"}, "P1M", "expected a duration"),
        ({"dtype": "time"}, "noon", "expected a time of day"),
    ],
)
def test_cell_that_the_dtype_cannot_hold_is_refused_by_name(fields, cell, message):
    with pytest.raises(InvalidInput, match=f"c: .*{message}"):
        built(tensor("c", "STRING") | fields, [cell])


@pytest.mark.parametrize("fields", [{"zone": "Mars/Olympus"}, {"dtype": "dates"}, {"dtype": "flt"}])
def test_zone_or_dtype_that_pandas_lacks_fails_the_version(fields):
    with pytest.raises(BatchlineError, match="cannot make the column c"):
        built(tensor("c", "DATETIME") | fields, ["NaT"])


SIZES = ["small", "größer", "huge"]
TRIPS = pandas.DataFrame(
    {
        "size": pandas.Categorical(SIZES * 10, SIZES, ordered=True),
        "line": pandas.Categorical([7, 3, 3, 9, 7] * 6),
        "left at": pandas.date_range("2024-03-20", periods=30, freq="19h", tz="Europe/Zurich"),
        "bags": np.arange(30) % 4,
    }
)
TRIP_INPUTS = [
    tensor("size", "STRING", dtype="category", categories=SIZES, ordered=True),
    tensor("line", "INT64", dtype="category", categories=[3, 7, 9]),
    tensor("left at", "DATETIME", dtype="datetime64[ns]", zone="Europe/Zurich"),
    tensor("bags", "INT64", dtype="int64"),
]


def trip_features(frame):
    made = {"size": frame["size"].cat.codes, "left at": frame["left at"].dt.hour}
    return frame.assign(**made, bags=frame["bags"].astype(str).str.len())


def sent(frame):
    in_utc = frame.assign(**{"left at": frame["left at"].dt.tz_convert("UTC").astype(str)})
    return [{n: v if v == v else None for n, v in row.items()} for row in in_utc.to_dict("records")]


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    since("sklearn", "1.1")
    encoding = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    columns = make_column_transformer(
        (encoding, make_column_selector(dtype_include="category")),
        (SimpleImputer(), make_column_selector(dtype_include="number")),
    )
    model = make_pipeline(FunctionTransformer(trip_features), columns, Ridge())
    model.fit(TRIPS, np.random.default_rng(0).random(30))
    file = pickled(model, tmp_path_factory.mktemp("trips"))
    return model, loaded(file, {"signature": {"inputs": TRIP_INPUTS}})


def test_pipeline_with_accessors_answers_as_in_the_notebook(trips):
    model, version = trips
    gaps = TRIPS[:4].mask(np.eye(4, dtype=bool))
    rows = version.run(*sent(TRIPS), *sent(gaps[3:]), *sent(gaps[:3].astype({"bags": int})))
    expected = map(model.predict, (TRIPS, gaps[3:], gaps[:3].astype({"bags": int})))
    assert_same([row["prediction"] for row in rows], np.concatenate([*expected]))
    assert version.inspection.runs_alone == ""
    assert refusal(version, sent(TRIPS.assign(bags=None))[0] | {"extra": 1}).path == "extra"


def test_new_category_is_left_to_an_encoder_and_refused_where_codes_are_read(trips):
    model, version = trips
    usual = sent(TRIPS)[0]
    rows = version.run(usual | {"line": 12}, usual | {"size": "tiny"}, usual)
    new_line = TRIPS[:1].assign(line=pandas.Categorical([12]))
    assert_same(rows[0]["prediction"], model.predict(new_line)[0])
    assert str(rows[1]) == "size: unknown category; expected small, größer, huge"
    assert_same(rows[2]["prediction"], model.predict(TRIPS[:1])[0])


def ratio(frame):
    return (frame[10] / frame[20]).to_frame()


def test_columns_that_were_numbered_are_so_again(tmp_path):
    frame = pandas.DataFrame({20: [1, 2, 4], 10: [3.0, 1.0, 9.0]})
    model = make_pipeline(FunctionTransformer(ratio), Ridge()).fit(frame, [1, 2, 3])
    inputs = [tensor("20", "INT64", dtype="int64"), tensor("10", "FP64", dtype="float64")]
    version = loaded(pickled(model, tmp_path), {"signature": {"inputs": inputs}})
    rows = version.run(*frame.rename(columns=str).to_dict("records"))
    assert_same([row["prediction"] for row in rows], model.predict(frame))
