"""What counts as drift, between the profile of an example and rows as the log holds them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace

from batchline.client.example.sampling import sample_example
from batchline.core.data.signature import Signature, TensorSpec
from batchline.translators.scores import LABELS, SCORES
from inference.jobs.results import nested
from inference.quality.drift.comparison import Comparison
from inference.quality.drift.profiles import (
    ReferenceProfiles,
    compared_outputs,
    of_sample,
    of_tables,
)

N = 2000


def judge(example, *windows, inputs=None, **options):
    sample = sample_example(example, None, keep_rows=True)
    inputs = inputs or tuple(replace(spec, nullable=True) for spec in sample.columns)
    comparison = Comparison(Signature(inputs), ReferenceProfiles(of_sample(sample, inputs)))
    for window in windows:
        comparison.add(pa.table({f"input.{name}": cells for name, cells in window.items()}))
    return {column["name"]: column for column in comparison.judge(**options)}


def pick(rng, count, n=N):
    return np.char.add("c", rng.integers(count, size=n).astype(str)).astype(object)


def texts(rng, words):
    return [f"{rng.random()} " + "word " * k for k in rng.poisson(words, N)]


def with_share(values, value, share):
    values[: int(len(values) * share)] = value
    return values


# How to draw a column, how to draw it once it has changed, and the aspect that then shows it.
KINDS = {
    "mean": (lambda r: r.normal(size=N), lambda r: r.normal(0.5, size=N), "values"),
    "spread": (lambda r: r.normal(size=N), lambda r: r.normal(0, 1.6, N), "values"),
    "imputed": (
        lambda r: r.normal(size=N),
        lambda r: with_share(r.normal(size=N), 0, 0.15),
        "values",
    ),
    "outliers": (
        lambda r: r.pareto(2, N),
        lambda r: with_share(r.pareto(2, N), 1e9, 0.08),
        "values",
    ),
    "rounded": (
        lambda r: r.lognormal(10, 1.5, N).astype(int),
        lambda r: r.lognormal(11.5, 1.5, N).astype(int),
        "values",
    ),
    "flag": (lambda r: r.random(N) < 0.05, lambda r: r.random(N) < 0.16, "categories"),
    "gaps": (lambda r: r.random(N), lambda r: with_share(r.random(N), np.nan, 0.1), "gaps"),
    "all gone": (lambda r: pick(r, 3), lambda r: pa.nulls(N, pa.string()), "gaps"),
    "new": (lambda r: pick(r, 3), lambda r: with_share(pick(r, 3), "new", 0.05), "categories"),
    "one of many": (
        lambda r: pick(r, 700),
        lambda r: with_share(pick(r, 700), "c699", 0.2),
        "categories",
    ),
    "each a little": (
        lambda r: pick(r, 40),
        lambda r: np.concatenate([pick(r, 40, N // 2), pick(r, 20, N // 2)]),
        "categories",
    ),
    "length": (lambda r: texts(r, 20), lambda r: texts(r, 26), "lengths"),
    "list": (
        lambda r: [[1] * k for k in r.poisson(9, N)],
        lambda r: [[1] * k for k in r.poisson(12, N)],
        "lengths",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_is_found_and_new_rows_like_the_old_are_not(kind):
    same, changed, aspect = KINDS[kind]
    rng = np.random.default_rng(0)
    example = {"x": same(rng)}
    assert not judge(example, {"x": same(rng)})["x"]["drifted"]
    found = judge(example, {"x": changed(rng)}, details=True)["x"]
    assert (found["drifted"], found["aspect"]) == (True, aspect)
    for side in ("reference", "logged") if found["distribution"]["bars"] else ():
        assert sum(bar[side] for bar in found["distribution"]["bars"]) == pytest.approx(1, abs=1e-3)


def test_the_score_is_cohens_h():
    window = {"x": np.arange(1000) < 450}
    assert judge({"x": np.arange(1000) < 250}, window)["x"]["score"] == pytest.approx(0.4234, 1e-3)


def test_a_small_shift_is_no_drift_however_many_rows_show_it():
    rng = np.random.default_rng(0)
    found = judge({"x": rng.normal(size=100_000)}, {"x": rng.normal(0.1, size=300_000)})["x"]
    assert (found["drifted"], found["threshold"]) == (False, 0.2)
    assert found["score"] == pytest.approx(0.08, abs=0.02)


def test_prices_that_all_rise_a_little_are_no_new_categories():
    prices = np.random.default_rng(0).integers(100, size=N) * 10
    assert not judge({"x": prices}, {"x": prices + 1})["x"]["drifted"]


def test_few_rows_raise_the_threshold_and_fewer_tell_nothing():
    rng = np.random.default_rng(0)

    def found(example, window):
        return judge({"x": rng.normal(size=example)}, {"x": rng.normal(9, size=window)})["x"]

    assert found(50, 1000)["threshold"] > found(1000, 150)["threshold"] > 0.3
    for column in (found(20, 1000), found(1000, 99)):
        assert (column["score"], column["drifted"]) == (None, False)
        assert column["note"] == "too few rows to tell"


def test_ids_and_dates_move_by_nature_but_their_gaps_count():
    def table(start):
        serial = np.arange(start, start + N)
        days = np.datetime64("2024-01-01") + serial // 100
        return {
            "number": serial,
            "customer_id": serial // 8,
            "order": np.char.add("order-", serial.astype(str)).astype(object),
            "day as text": days.astype(str).astype(object),
            "created_at": 1.7e9 + serial * 60.5,
            "day": days,
            "store_id": serial % 5 + (start > 0),
        }

    later = table(50_000)
    later["day"] = later["day as text"].copy()
    drifted = [name for name, c in judge(pd.DataFrame(table(0)), later).items() if c["drifted"]]
    # It has few values, so it is a category.
    assert drifted == ["store_id"]
    later["day"][:300] = "NaT"
    assert judge(pd.DataFrame(table(0)), later)["day"]["aspect"] == "gaps"


def test_each_element_of_a_vector_is_judged_under_its_name_in_the_served_precision():
    rng = np.random.default_rng(0)
    example = pd.DataFrame(rng.choice([0.1, 0.3, 0.7], (N, 3)), columns=["c", "b", "a"])
    spec = TensorSpec("x", "FP32", (3,), columns=("a", "b", "c"))
    window = example[["a", "b", "c"]].to_numpy(np.float32) + np.float32([0, 0, 0.2])
    found = judge(example, {"x": nested(window, "FP32")}, inputs=(spec,))
    assert [(name, c["drifted"]) for name, c in found.items()] == [
        ("a", False), ("b", False), ("c", True),
    ]  # fmt: skip


def test_a_large_tensors_noise_is_that_of_its_rows():
    rng = np.random.default_rng(0)

    def images(count, level=0):
        return rng.normal(level, size=(count, 1, 1)) + np.zeros((8, 8))

    example = images(60)
    assert not judge(example, {"x": nested(images(200), "FP64")})["x"]["drifted"]
    assert judge(example, {"x": nested(images(200, 2), "FP64")})["x"]["drifted"]


def test_codes_that_a_file_gave_as_numbers_match_the_texts_that_callers_send():
    example, spec = {"zip": np.tile([1234, 98765], 500)}, TensorSpec("zip", "STRING", ())
    assert judge(example, {"zip": ["01234", "98765"] * 500}, inputs=(spec,))["zip"]["score"] == 0
    assert judge(example, {"zip": ["01234", "5"] * 500}, inputs=(spec,))["zip"]["drifted"]


def test_gaps_that_the_server_refuses_are_not_missed():
    example, spec = {"x": ["a", "b", None] * 300}, TensorSpec("x", "STRING", ())
    assert judge(example, {"x": ["a", "b"] * 300}, inputs=(spec,))["x"]["score"] < 1e-6


def test_batches_add_up_to_the_whole():
    rng = np.random.default_rng(0)
    example = {"x": rng.normal(size=N), "c": pick(rng, 9)}
    window = {"x": rng.normal(0.3, size=N), "c": pick(rng, 11)}
    parts = [{name: cells[at::7] for name, cells in window.items()} for at in range(7)]
    assert judge(example, *parts) == judge(example, window)


def test_a_file_gives_the_profiles_that_the_same_example_does():
    rng = np.random.default_rng(0)
    example = {
        "number": with_share(rng.normal(size=N), np.nan, 0.1),
        "text": with_share(pick(rng, 9), None, 0.1),
        "flag": rng.random(N) < 0.3,
        "day": with_share(np.full(N, np.datetime64("2024-03-01")), np.datetime64("NaT"), 0.1),
        "vector": rng.normal(size=(N, 2)),
        "image": rng.normal(size=(N, 2, 2)),
        "list": [[1] * k for k in rng.poisson(9, N)],
    }
    sample = sample_example(example, None, keep_rows=True)
    cells = example | {name: nested(example[name], "FP64") for name in ("vector", "image")}
    table = pa.table(cells | {"day": example["day"].astype(str)})
    found = of_tables([table[:0], table[:700], table[700:]], N, sample.columns)
    assert found == of_sample(sample, sample.columns)


def test_a_ranking_is_compared_by_its_best_class_however_many_are_asked_for():
    def answers(glad, best=0.9, top_k=2):
        labels = [["glad", "sad"]] * glad + [["sad", "glad"]] * (N - glad)
        scores = [[best, 1 - best][:top_k]] * N
        cells = {"labels": [each[:top_k] for each in labels], "scores": scores}
        return pa.table({name: [*rows, None, []] for name, rows in cells.items()})

    def drifted(table):
        comparison = Comparison(signature, ReferenceProfiles({}, profiles))
        comparison.add(table.rename_columns(["output.labels", "output.scores"]))
        return [column["name"] for column in comparison.judge() if column["drifted"]]

    signature = Signature((), (LABELS, SCORES))
    profiles = of_tables([answers(1000)], N + 2, compared_outputs(signature))
    assert drifted(answers(1000, top_k=1)) == []
    assert drifted(answers(1400)) == ["labels"]
    assert drifted(answers(1000, best=0.6)) == ["scores"]


def test_a_column_whose_values_cannot_be_compared_says_so():
    spec = TensorSpec("x", "STRING", ())
    found = judge({"x": np.tile([1.5, 2.5], 500)}, {"x": ["9"] * 500}, inputs=(spec,))["x"]
    assert found["note"].startswith("only its gaps are compared")
