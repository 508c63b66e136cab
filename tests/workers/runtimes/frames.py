"""Made-up tables, and what the tests of table models do with them."""

from importlib import import_module

import joblib
import numpy as np
import pandas
import pytest
from packaging.version import Version as Release
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from batchline.core.config.version_config import parse_config
from batchline.core.data.checks import check_rows
from batchline.core.versions import InspectionResult, Version
from tests.support.inspected import Inspected
from tests.workers.runtimes.served import assert_same

NUMBERS, TEXTS = ["body mass", "wing"], ["region", "sex"]


def before(module, release):
    """Whether the installed library is older than `release`; see `test_old_releases.py`."""
    return Release(import_module(module).__version__) < Release(release)


def since(module, release):
    """Skip the test where the library itself cannot yet do what it needs."""
    if before(module, release):
        pytest.skip(f"needs {module} {release}")


def birds(count=120):
    """A table with gaps, texts, a boolean and a category NA, and each row's species."""
    random = np.random.default_rng(0)
    frame = pandas.DataFrame(
        {
            "region": random.choice(["EU", "NA", "SA"], count),
            "body mass": random.normal(4, 1, count).round(2),
            "sex": random.choice(["female", "male"], count),
            "wing": random.integers(170, 230, count),
            "ringed": random.random(count) < 0.5,
        }
    )
    score = frame["body mass"] + frame["ringed"] + (frame["region"] == "NA")
    score += frame["sex"] == "male"
    frame.loc[1::7, "body mass"] = frame.loc[2::5, "sex"] = np.nan
    return frame, np.array(["auk", "gull", "tern"])[np.digitize(score, [4.8, 5.8])]


def imputing(final, numbers=NUMBERS, texts=TEXTS, booleans=("ringed",)):
    """The usual pipeline, which drops any other column."""
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), texts),
        ("passthrough", list(booleans)),
    )
    return make_pipeline(columns, final)


def categorical(frame):
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude=["number", "bool"]), "category"))


def rows_of(frame):
    """The rows as a caller sends them, with null for a gap."""
    return [{n: v if v == v else None for n, v in row.items()} for row in frame.to_dict("records")]


def pickled(model, folder):
    joblib.dump(model, folder / "model.joblib")
    return folder / "model.joblib"


def stored(file, inputs, outputs, **config):
    """A version that an earlier release registered, so that it is loaded and never inspected."""
    config = parse_config({"signature": {"inputs": inputs, "outputs": outputs}, **config})
    return Inspected(
        Version("uid", "m", 1, config, InspectionResult(config.signature), True), file.parent
    )


def refusal(version, row):
    (error,) = check_rows(version.version.signature, [row]).errors.values()
    return error


def assert_gives(version, frame, **expected):
    rows = version.run(*rows_of(frame))
    assert [row for row in rows if not isinstance(row, dict)] == []
    for name, values in expected.items():
        assert_same([row[name] for row in rows], values)
