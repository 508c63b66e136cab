"""The rules by which rows are read and made up, and candidates are checked and timed."""

import itertools
import random

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cosine

from batchline.core.config.version_config import parse_config
from batchline.core.data.checks import check_rows
from batchline.core.data.items import Block, Items
from batchline.core.errors import BadRequest
from batchline.core.optimization import CandidateReport
from batchline.core.versions import InspectionResult, Version
from tests.support.models import tensor
from workers.optimization import rows, timing
from workers.optimization.baseline import Answered
from workers.optimization.checking import Checker
from workers.optimization.data import read_data
from workers.optimization.search import choose
from workers.optimization.trial import Entrant

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=100)
VECTORS = RANDOM.normal(size=(100, 64))
NOISE = RANDOM.normal(size=(100, 64))
TARGETS = VECTORS[:, :2] * [1e6, 1] + [9e6, 0]
TABLE = [tensor("mass", "FP64", nullable=True), tensor("island", "STRING", nullable=True)]


def version_of(inputs=(), outputs=(), runtime="sklearn"):
    config = parse_config({"runtime": runtime, "signature": {"inputs": inputs, "outputs": outputs}})
    return Version("uid", "m", 1, config, InspectionResult(config.signature))


def check(name, then, now):
    """Compare one output on 100 rows of data. None is an item that failed."""
    sides = [[None if v is None else {name: np.array(v)} for v in side] for side in (then, now)]
    like = sides[0][-1][name]
    spec = tensor(name, "FP64" if like.dtype.kind == "f" else "INT64", list(like.shape))
    blocks = [Block([*range(1, 101)], {})]
    batch = Answered(rows.CheckedRows(rows.DATA, blocks, True), blocks, sides[0])
    return Checker(version_of(outputs=[spec]), "cpu", [batch]).check([sides[1]])


def with_first(values, *first):
    return [*first, *values[len(first) :]]


@pytest.mark.parametrize(
    ("name", "then", "now", "inexact", "fault"),
    [
        ("y", VALUES, VALUES.astype(np.float32).astype(float), "", ""),
        ("y", with_first(VALUES, None, np.nan), with_first(VALUES, None, np.nan), "", ""),
        ("y", VALUES, with_first(VALUES, VALUES[0] + 0.001), "rounding: row 1 of the data", ""),
        ("y", VALUES * 1e-7, VALUES * 1.01e-7, "beyond rounding", ""),
        ("y", VALUES + 1e9, np.full(100, 1e9), "beyond rounding", "error in 'y' is over 5%"),
        ("y", TARGETS, TARGETS.astype(np.float32).astype(float), "", ""),
        ("y", TARGETS, with_first(TARGETS, TARGETS[0] + [0, 1]), "rounding: row 1 of", ""),
        ("y", VALUES, with_first(VALUES, np.nan), "NaN", "NaN"),
        ("y", VALUES, with_first(VALUES, None), "fails where", "fails where the original answers"),
        ("y", with_first(VALUES, None), VALUES, "answers where", "answers where the original"),
        ("label", [0] * 100, with_first([0] * 100, 1, 1), "labels: rows 1, 2 of the data", ""),
        ("label", [0] * 100, with_first([0] * 100, 1, 1, 1), "labels", "over 2%"),
        ("scores", [[0.501, 0.499]] * 100, [[0.499, 0.501]] * 100, "labels", "over 2%"),
        ("embedding", VECTORS, VECTORS + NOISE / 10, "beyond rounding", ""),
        ("embedding", VECTORS, VECTORS + NOISE / 6, "beyond rounding", "mean cosine"),
        ("embedding", VECTORS, with_first(VECTORS, VECTORS[0] + NOISE[0]), "row 1", "least cosine"),
        ("embedding", VECTORS, VECTORS * 2, "beyond rounding", "error in 'embedding'"),
    ],
)
def test_what_is_exact_what_is_lossy_and_what_is_broken(name, then, now, inexact, fault):
    found = check(name, then, now)
    assert (bool(found.inexact), bool(found.fault)) == (bool(inexact), bool(fault))
    assert inexact in found.inexact
    assert fault in found.fault


def test_the_loss_of_embeddings_is_their_cosine():
    cosines = 1 - np.array([*map(cosine, VECTORS, VECTORS + NOISE / 10)])
    loss = check("embedding", VECTORS, VECTORS + NOISE / 10).real
    assert (loss.mean_cosine, loss.least_cosine, loss.largest) == pytest.approx(
        (cosines.mean(), cosines.min(), np.abs(NOISE).max() / 10)
    )


def test_made_up_rows_have_a_gap_and_an_unseen_value_in_each_input_alone():
    version = version_of(TABLE)
    usual = check_rows(version.signature, [{"mass": 5, "island": "Dream"}]).blocks
    made = [block.row(0) for block in rows.odd_rows(version, usual, "cpu")]
    found = {(str(row["mass"]), str(row.get("island"))[:7]) for row in made}
    assert {("nan", "Dream"), ("5.0", "None"), ("5.0", "a value"), ("0.0", "Dream")} <= found


def race(pace_of_candidate, seed=0):
    """Race on a machine whose load drifts fivefold, and which stalls one call in ten."""
    chance, calls = random.Random(seed), itertools.count()

    def timer(seconds):
        def run(blocks):
            load = 1 + next(calls) / 25
            return seconds * load * (4 if chance.random() < 0.1 else chance.uniform(1, 1.1))

        return run

    item = Block([0], {})
    return timing.race(timer(1), timer(pace_of_candidate), timing.Workload([item] * 3, [item]))


def test_noise_and_drift_make_no_winner_and_hide_no_real_gain():
    assert not any(race(pace, seed).is_faster for seed in range(50) for pace in (1, 0.97))
    assert sum(race(0.6, seed).is_faster for seed in range(50)) >= 47


@pytest.mark.parametrize(("lossy_pace", "chosen"), [(0.48, "exact"), (0.4, "lossy")])
@pytest.mark.parametrize("shows_no_loss", [False, True])
def test_a_lossy_candidate_must_beat_an_exact_one_by_the_margin(lossy_pace, chosen, shows_no_loss):
    def entrant(name, pace, verdict="faster"):
        race = timing.Race([timing.Pace(1, 1)], [timing.Pace(pace, pace)])
        report = CandidateReport(name, verdict, exact=name == "exact" or shows_no_loss)
        return Entrant(report, None, None, race, lossy=name == "lossy")

    entrants = [entrant("wrong", 0.1, "rejected"), entrant("exact", 0.5)]
    assert choose([*entrants, entrant("lossy", lossy_pace)]).report.name == chosen


def read(path, inputs, **options):
    found = read_data(path, {"name": path.name} | options, version_of(inputs).signature)
    last = max(number for block in found.blocks for number in block.indexes)
    by_number = enumerate(Items(last + 1, found.blocks).rows())
    return {n: [a.tolist() for a in row.values()] for n, row in by_number if row}, found


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rows.csv", lambda table, path: table.to_csv(path, sep=";", decimal=",")),
        ("rows.parquet", pd.DataFrame.to_parquet),
        ("rows.jsonl.gz", lambda table, path: table.to_json(path, orient="records", lines=True)),
    ],
)
def test_a_table_is_read_as_a_job_reads_it(tmp_path, name, write):
    table = pd.DataFrame({"island": ["Dream", None], "mass": [1.5, 2.25]})
    write(table, tmp_path / name)
    assert read(tmp_path / name, TABLE)[0] == {1: [1.5, "Dream"], 2: [2.25]}


def test_what_only_an_example_may_be_is_read_as_one(tmp_path):
    np.save(tmp_path / "rows.npy", [[1, 2], [3, 4]])
    assert read(tmp_path / "rows.npy", [tensor("v", shape=[2])])[0] == {1: [[1, 2]], 2: [[3, 4]]}
    (tmp_path / "rows.csv").write_text("sentence,label\ngood day,1\n")
    assert read(tmp_path / "rows.csv", [tensor("text", "STRING")])[0] == {1: ["good day"]}


def test_rows_are_drawn_from_all_of_a_long_file(tmp_path):
    pd.DataFrame({"x": range(1, 30_001)}).to_parquet(path := tmp_path / "rows.parquet")
    taken, found = read(path, [tensor("x")])
    assert taken == {number: [number] for number in range(1, 30_001, 3)}
    assert found.notes() == ["10,000 of the data's 30,000 rows were drawn."]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", "Secret,Hidden\nSecret,Hidden\n", "needs a column for each of mass, island"),
        ("a.csv", "mass,island\nSecret,a\n", r"no row fits the signature: see rows 1 \(mass\)"),
        ("a.csv", 'mass,island\n"7,654",a\n', "data, row 1: .* option `decimal`"),
        ("a.parquet", "Secret", "it is damaged"),
        ("a.npy", "Secret", "it is damaged"),
        ("a.csv", "", "no rows"),
        ("a.json", '[{"mass": 1, "island": "Secret"}, {"mass": 2}]', "must be JSON Lines"),
        ("a.pkl", "Secret", r"save it as one of .*\.tgz$"),
    ],
)
def test_a_bad_file_is_refused_without_a_value_of_it(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadRequest, match=said) as refused:
        read(tmp_path / name, TABLE)
    assert "Secret" not in str(refused.value)
    assert "654" not in str(refused.value)
