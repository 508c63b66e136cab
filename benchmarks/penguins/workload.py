"""The Palmer penguins: a pipeline that is fitted on some rows, and asked about the others."""

from functools import cache
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.wires import Array
from benchmarks.workloads import Workload
from tests.support.real_tables import penguins

_SIZES = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
_WORDS = ["island", "sex"]


@cache
def split() -> Any:
    """The training rows, the other rows, and the species of each."""
    table = penguins()
    return train_test_split(table[_SIZES + _WORDS], table["species"], test_size=0.4, random_state=0)


def workload(trees: int) -> Workload:
    """A request is one row without gaps, as a record array, and its answer the probabilities."""
    training, others, species, _ = split()
    rows = others.dropna().to_records(index=False)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), _SIZES),
        (OneHotEncoder(handle_unknown="ignore"), _WORDS),
    )
    model = make_pipeline(columns, RandomForestClassifier(trees, random_state=0))
    return Workload(
        save_model=lambda path: joblib.dump(model.fit(training, species), path),
        request=lambda random: rows[random.integers(len(rows), size=1)],
        connections=(1, 64),
        batches=(32, 64),
        suffix=".joblib",
        answers=_answers,
        # Many rows have the same answer, so a few would prove little.
        checked=128,
    )


def _answers(model: Path, requests: list[Array]) -> list[Array]:
    table = pd.DataFrame(np.concatenate(requests))
    return list(joblib.load(model).predict_proba(table)[:, None])
