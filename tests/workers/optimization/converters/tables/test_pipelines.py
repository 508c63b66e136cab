"""A converted scikit-learn model gives what scikit-learn gives, and refuses what it refuses."""

import subprocess
import sys

import msgspec
import numpy as np
import pandas
import pytest
from onnx import TensorProto, helper
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    BaggingClassifier,
    ExtraTreesRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from batchline.core.errors import InvalidConfig
from tests.support.inspected import Inspected, loaded
from tests.support.models import tensor
from tests.workers.optimization.converters.tables.converting import converted, original_of
from tests.workers.runtimes.frames import (
    NUMBERS,
    TEXTS,
    assert_gives,
    birds,
    categorical,
    imputing,
    pickled,
)
from workers.optimization.converters.tables import converter
from workers.optimization.interface import Unfit

FRAME, SPECIES = birds()
X, Y = load_iris(return_X_y=True)
ODD = [{"x": [value, 3, 4, 1]} for value in (np.nan, np.inf, -np.inf, 1e39, 0, -1e30)]


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    with threadpool_limits(1):
        yield


def forest(**options):
    return RandomForestClassifier(6, random_state=0, **options)


def table(steps, dtype="float64"):
    """The content of a file that someone wrote by hand."""
    last = {"type": "transformed", "form": {"kind": "array", "dtypes": [dtype]}}
    return {"format": 1, "transformer": {"type": "serial", "steps": steps}, "estimator": last}


def reading(file):
    """A graph that adds the first bytes of a file to its input."""
    data = TensorProto(name="W", data_type=TensorProto.DOUBLE, dims=[1], data_location="EXTERNAL")
    data.external_data.add(key="location", value=file)
    x, y = (helper.make_tensor_value_info(name, TensorProto.DOUBLE, None) for name in "XY")
    graph = helper.make_graph([helper.make_node("Add", ["X", "W"], ["Y"])], "g", [x], [y], [data])
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """Its leaves are mixed, so two classes can tie in all but the last bit."""
    model = imputing(forest(min_samples_leaf=3)).fit(FRAME, SPECIES)
    pair, rows = converted(model, FRAME, tmp_path_factory.mktemp("usual"))
    return pair, rows, model, converter.probes(pair.original)


@pytest.mark.xdist_group("usual-pipeline")
class TestTheUsualPipeline:
    def test_gives_scikit_learns_answers_to_the_bit(self, usual):
        pair, rows, model, probes = usual
        expected = {"label": model.predict(FRAME), "probabilities": model.predict_proba(FRAME)}
        assert_gives(Inspected(pair.converted.version, pair.folder), FRAME, **expected)
        assert pair.assert_same([*rows, *probes], tolerance=0) == 0

    @pytest.mark.filterwarnings("ignore:overflow")
    def test_refuses_an_item_in_the_same_words(self, usual):
        pair, (row, *_), *_ = usual
        bad = [{"region": "Mars"}, {"body mass": np.inf}, {"body mass": 1e300}]
        assert pair.assert_same([row, *(row | change for change in bad)]) == len(bad)

    def test_a_batch_of_any_size_gives_the_same(self, usual):
        pair, rows, *_ = usual
        assert pair.converted.max_items > 1024
        pair.assert_same(rows * 10, tolerance=0)

    def test_probes_would_catch_inputs_that_are_rounded_to_fp32(self, usual):
        pair, *_, probes = usual

        def changed(items):
            items = [item for item in items if item["body mass"]]
            rounded = [item | {"body mass": float(np.float32(item["body mass"]))} for item in items]
            answers = [
                [own["probabilities"] for own, _ in pair.results(i)] for i in (items, rounded)
            ]
            return np.not_equal(*answers).any(axis=1).sum()

        assert changed(probes) >= 5
        assert {probe["region"] for probe in probes} >= {"EU", "NA", "SA"}

    def test_needs_no_trust_and_no_library(self, usual):
        pair, rows, *_ = usual
        version = pair.converted.version
        assert (pair.runtime, pair.notes, version.trusted) == ("onnx-table", (), False)
        assert [file.name for file in pair.folder.iterdir()] == ["model.table"]
        assert version.constant_cost
        script = (
            "import sys, pathlib, numpy\n"
            "sys.modules.update(dict.fromkeys(['sklearn', 'pandas', 'scipy', 'onnx']))\n"
            "from workers.runtimes.tabular.converted.runtime import Host, read_conversion\n"
            f"conversion = read_conversion('model.table', Host(pathlib.Path('{pair.folder}')))\n"
            f"inputs = {{name: numpy.array([cell]) for name, cell in {rows[0]}.items()}}\n"
            "print(conversion.predict(inputs)['label'][0])"
        )
        printed = subprocess.check_output([sys.executable, "-c", script], text=True)
        assert printed.strip() == SPECIES[0]

    @pytest.mark.parametrize(
        ("content", "problem"),
        [
            (b"text", "not a file that batchline optimize wrote"),
            ({"format": 2}, "has format 2"),
            (table([], "U200000000"), "matching regex"),
            (table([{"type": "graph", "graph": reading("../other")}]), "data outside itself"),
        ],
    )
    def test_another_file_is_refused(self, usual, tmp_path, content, problem):
        (tmp_path / "model.table").write_bytes(msgspec.msgpack.encode(content))
        with pytest.raises(InvalidConfig, match=problem):
            Inspected(usual[0].converted.version, tmp_path).executor()


ARRAYS = {
    "a forest of pure leaves, two classes": (make_pipeline(StandardScaler(), forest()), Y == 1),
    "several outputs": (ExtraTreesRegressor(3, random_state=0), np.c_[Y * 1e9 + 0.1, X[:, 0]]),
    "boosting": (GradientBoostingClassifier(n_estimators=4), Y),
    "boosted numbers": (
        make_pipeline(MinMaxScaler(), GradientBoostingRegressor(n_estimators=4)),
        Y,
    ),
    "histograms": (HistGradientBoostingRegressor(loss="poisson", max_iter=4), Y),
    "a search": (GridSearchCV(make_pipeline(PCA(2), LogisticRegression()), {}, cv=2), Y * 1.0),
    "a union": (make_pipeline(make_union(PCA(1), SimpleImputer(add_indicator=True)), Ridge()), Y),
    "a label alone": (make_pipeline(FunctionTransformer(np.log1p), LinearSVC()), Y.astype(str)),
    "a transformer": (make_pipeline(SimpleImputer(), StandardScaler()), Y),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARRAYS)
def test_a_model_of_rows_is_converted_whole(name, tmp_path):
    model, target = ARRAYS[name]
    pair, rows = converted(model.fit(X, target), X, tmp_path)
    assert pair.runtime == "onnx-table"
    pair.assert_exact(rows + ODD)


def test_a_model_that_was_trained_in_fp32_scales_in_fp32(tmp_path):
    model = make_pipeline(StandardScaler(), forest()).fit(X.astype(np.float32), Y)
    config = {"signature": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [4]}]}}
    pair, rows = converted(model, X, tmp_path, config=config)
    assert pair.runtime == "onnx-table"
    pair.assert_exact(rows, tolerance=0)


def test_trees_follow_gaps_and_categories_that_are_rare_unseen_or_numbers(tmp_path):
    frame = FRAME.assign(sex=FRAME["sex"].astype(object).where(FRAME["sex"].notna(), None))
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=3), ["wing"]),
        (OneHotEncoder(drop="if_binary"), ["ringed"]),
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), TEXTS),
        remainder="passthrough",
        sparse_threshold=0,
    )
    pair, rows = converted(make_pipeline(columns, forest()).fit(frame, SPECIES), frame, tmp_path)
    assert pair.runtime == "onnx-table"
    changes = [{"region": "Mars"}, {"wing": 7}, {"wing": None}, {"sex": "other"}, {"region": None}]
    pair.assert_exact(rows + [row | change for row in rows[:9] for change in changes], tolerance=0)


def test_probes_lie_on_both_sides_of_a_threshold_behind_other_steps(tmp_path):
    frame = FRAME[NUMBERS].dropna().astype({"wing": "Int64"})
    labels = ((frame["wing"] > 200) & (frame["body mass"] > 4)).astype(int)
    steps = FunctionTransformer(doubled), StandardScaler(), DecisionTreeClassifier()
    model = make_pipeline(*steps).fit(frame, labels)
    (folder := tmp_path / "original").mkdir()
    inputs = [tensor("body mass", "FP64"), tensor("wing", "INT64", dtype="Int64")]
    version = loaded(pickled(model, folder), {"signature": {"inputs": inputs}})
    probes = converter.probes(original_of(version, [{"body mass": 9.0, "wing": 229}]))
    probes = pandas.DataFrame(probes).dropna()
    probes["label"] = model.predict(probes.astype({"wing": "Int64"}))
    lowest, highest = probes.query("label == 1").min(), probes.query("label == 0")
    assert highest.query("wing < 229")["wing"].max() + 1 == lowest["wing"]
    last = highest.query("wing == 229")["body mass"].max()
    assert np.nextafter(last, 9) == lowest["body mass"]


def test_histogram_boosting_splits_by_categories(tmp_path):
    frame = categorical(FRAME)
    model = HistGradientBoostingClassifier(max_iter=4, min_samples_leaf=3).fit(frame, SPECIES)
    pair, rows = converted(model, frame, tmp_path)
    assert pair.runtime == "onnx-table"
    pair.assert_exact(rows + [row | {"region": "Mars"} for row in rows[:9]])


def with_ratio(frame):
    return frame.assign(ratio=frame["wing"] / frame["body mass"])


def doubled(frame):
    return frame.assign(wing=frame["wing"] * 2)


PARTLY = {
    "the first step": (
        make_pipeline(FunctionTransformer(with_ratio), imputing(forest(), [*NUMBERS, "ratio"])),
        ["FunctionTransformer"],
    ),
    "a text, and a step that takes a converted one's frame": (
        make_pipeline(
            make_column_transformer(
                (TfidfVectorizer(), "region"),
                (
                    make_pipeline(
                        SimpleImputer().set_output(transform="pandas"), FunctionTransformer(doubled)
                    ),
                    NUMBERS,
                ),
            ),
            LogisticRegression(),
        ),
        ["TfidfVectorizer", "FunctionTransformer"],
    ),
    "the last step": (imputing(BaggingClassifier(n_estimators=2)), ["BaggingClassifier"]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PARTLY)
def test_a_step_that_cannot_be_converted_stays_and_the_rest_is_converted(name, tmp_path):
    model, staying = PARTLY[name]
    pair, rows = converted(model.fit(FRAME, SPECIES), FRAME, tmp_path)
    assert (pair.runtime, pair.stays()) == ("sklearn", staying)
    assert pair.assert_same([*rows, rows[0] | {"body mass": np.inf}]) == 1


def test_a_step_that_skl2onnx_gets_wrong_on_its_edge_stays(tmp_path):
    model = make_pipeline(Binarizer(threshold=2.25), LogisticRegression()).fit(X, Y)
    pair, _ = converted(model, X, tmp_path)
    assert pair.stays() == ["Binarizer"]
    pair.assert_same([{"x": [2.25] * 4}])


def test_boosting_picks_the_second_class_for_a_score_of_zero(tmp_path):
    data, labels = np.array([[0.0], [1], [2], [2]] * 20), [0, 1, 0, 1] * 20
    model = GradientBoostingClassifier(n_estimators=3).fit(data, labels)
    pair, _ = converted(model, data[:2], tmp_path)
    ((own, got),) = pair.results([{"x": [2]}])
    assert (own["label"], got["label"], got["probabilities"].tolist()) == (1, 1, [0.5, 0.5])


def test_a_classifier_whose_probabilities_tie_far_out_keeps_its_label(tmp_path):
    model = make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression())).fit(X, Y)
    pair, _ = converted(model, X, tmp_path)
    pair.assert_same([{"x": row} for row in np.random.default_rng(1).normal(0, 999, (40, 4))])


def last_digit(frame):
    return frame % 10


def test_a_step_that_stays_gets_large_integers_unrounded(tmp_path):
    frame = pandas.DataFrame({"id": np.arange(40)})
    columns = make_column_transformer(("passthrough", ["id"])).set_output(transform="pandas")
    model = make_pipeline(columns, FunctionTransformer(last_digit), Ridge())
    config = {"signature": {"inputs": [{"name": "id", "datatype": "INT64", "shape": []}]}}
    pair, _ = converted(model.fit(frame, frame["id"] % 10), frame, tmp_path, config=config)
    ((own, got),) = pair.results([{"id": 10**17 + 7}])
    assert got["prediction"] == own["prediction"] == pytest.approx(7, abs=0.1)


def test_a_wide_sparse_matrix_is_never_made_dense(tmp_path):
    texts = np.array([" ".join(f"w{n}x{k}" for k in range(70)) + f" y{n % 3}" for n in range(40)])
    model = make_pipeline(TfidfVectorizer(), forest()).fit(texts, np.arange(40) % 3)
    pair, rows = converted(model, texts, tmp_path)
    assert pair.stays() == ["TfidfVectorizer"]
    assert len(pair.converted.runtime.conversion.estimator.positions) < 200
    pair.assert_same(rows, tolerance=0)


def test_what_only_converts_in_fp32_needs_loss(tmp_path):
    model = SVC().fit(X, Y)
    with pytest.raises(Unfit, match=r"\(SVC\) stays as it is, since skl2onnx would round"):
        converted(model, X, tmp_path)
    (tmp_path := tmp_path / "lossy").mkdir()
    pair, rows = converted(model, X, tmp_path, "onnx-fp32")
    assert pair.runtime == "onnx-table"
    pair.assert_same(rows)
