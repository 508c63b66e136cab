"""Each library's model with each kind of example. The library judges rows that were not in it."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from batchline.client.example.files import sample_file
from batchline.client.example.sampling import sample_example
from batchline.client.frames import columns_of, plain_cell
from batchline.client.saving import save_model
from batchline.core.config.options import to_data
from batchline.core.errors import InvalidConfig
from tests.support.inspected import loaded
from tests.support.real_tables import flights

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """OpenMP's threads spin while they wait for each other, which takes minutes on busy cores."""
    import sklearn.ensemble  # noqa: F401

    with threadpool_limits(1):
        yield


def registered(model, example, folder, sample=None, keep_rows=True, trust_code=False):
    (folder := folder / "model").mkdir()
    saved = save_model(model, folder, example, trust_code)
    sample = sample or sample_example(example, saved, keep_rows)
    return loaded(folder, to_data(saved.config), sample=sample)


def booster(library):
    if library == "xgboost":
        from xgboost import XGBClassifier

        return XGBClassifier(n_estimators=15, enable_categorical=True, n_jobs=1)
    if library == "lightgbm":
        from lightgbm import LGBMClassifier

        return LGBMClassifier(n_estimators=15, verbose=-1, n_jobs=1)
    if library == "catboost":
        from catboost import CatBoostClassifier

        names = ["carrier", "aéroport", "haul", "month"]
        quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
        return CatBoostClassifier(15, cat_features=names, **quiet)
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier(max_iter=15)


@pytest.fixture(scope="module", params=["xgboost", "lightgbm", "catboost", "sklearn"])
def trained(request):
    table, late = flights(1500)
    table = table.drop(columns=["maker", "day", "scheduled"]).astype({"carrier": "category"})
    # XGBoost's file cuts such categories short, so a CSV could not stand in for them.
    table["aéroport"] = table["aéroport"].cat.rename_categories(["JFK", "LGA", "EWR"])
    return booster(request.param).fit(table, late), table, late


@pytest.mark.parametrize("way", ["frame", "no rows", "csv", "xlsx", "parquet"])
def test_every_way_in_gives_a_signature_with_the_librarys_answers(trained, way, tmp_path):
    model, table, late = trained
    example, sample = table.iloc[:300].assign(late=late, id=range(300)).iloc[:, ::-1], None
    if way in ("csv", "xlsx", "parquet"):
        getattr(example, f"to_{way.replace('xlsx', 'excel')}")(tmp_path / f"train.{way}")
        sample = sample_file(tmp_path / f"train.{way}")
    version = registered(model, None if sample else example, tmp_path, sample, way != "no rows")
    assert [spec.name for spec in version.version.signature.inputs] == list(table.columns)
    assert {column.name for column in version.sample.columns} == set(table.columns)
    assert not version.inspection.runs_alone
    columns = columns_of(table)
    items = [
        {name: plain_cell(cell) for name, cell in zip(columns, row, strict=True)}
        for row in zip(*columns.values(), strict=True)
    ]
    served = [outputs["probabilities"] for outputs in version.run(*items)]
    assert np.allclose(served, model.predict_proba(table), atol=1e-6)


def test_a_sparse_matrix_is_proved_and_never_served_with_other_answers(tmp_path):
    from scipy import sparse

    rows = sparse.random(300, 6, 0.4, "csr", random_state=0)
    labels = rows[:, 0].toarray().ravel() > 0
    (tmp_path / "xgboost").mkdir()
    assert registered(booster("lightgbm").fit(rows, labels), rows, tmp_path).sample.rows[0].answer
    # It takes the entries that are left out for missing values, not for zeros.
    with pytest.raises(InvalidConfig, match="the server's answer is not the model's own"):
        registered(booster("xgboost").fit(rows, labels), rows, tmp_path / "xgboost")


@pytest.mark.parametrize("form", ["tensor", "tuple", "frame"])
def test_a_torch_module_is_proved(form, tmp_path):
    import pandas as pd
    import torch

    rows = torch.randn(20, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    model, example = {
        "tensor": (torch.nn.Linear(3, 2), rows),
        "tuple": (torch.nn.CosineSimilarity(), (rows, rows.flip(0))),
        "frame": (torch.nn.Linear(3, 2), pd.DataFrame(rows.detach().numpy(), columns=[*"abc"])),
    }[form]
    sample = registered(model, example, tmp_path).sample
    assert sample.row_count == 20
    assert len(sample.rows) >= 8
    assert all(row.answer for row in sample.rows)


def test_a_transformers_pipeline_is_proved_on_texts(tmp_path):
    from transformers import pipeline

    from tests.support.tiny_transformers import TEXTS, tiny_bert

    classify = pipeline("text-classification", str(tiny_bert(tmp_path / "bert")))
    sample = registered(classify, TEXTS, tmp_path).sample
    assert {row.cells["text"] for row in sample.rows if row.answer} == set(TEXTS)
