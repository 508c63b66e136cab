"""A classifier of each library, fitted on a messy table as its users would. Only in .venv-heavy."""

from dataclasses import dataclass
from typing import Any

LIBRARIES = ("scikit-learn", "XGBoost", "LightGBM", "CatBoost")


@dataclass
class Fitted:
    model: Any
    # The table in the form that this library takes.
    table: Any


def fitted(library, table, labels, rows=None):
    """Fit on the first `rows` rows."""
    prepare, make = {
        "scikit-learn": (lambda table: table, _pipeline),
        "XGBoost": (_without_text, _xgboost),
        "LightGBM": (_without_text, _lightgbm),
        "CatBoost": (_without_text_gaps, _catboost),
    }[library]
    table = prepare(table)
    return Fitted(make(table).fit(table[:rows], labels[:rows]), table)


def _without_text(table):
    table = table.select_dtypes(exclude=["datetime", "datetimetz"])
    return table.astype(dict.fromkeys(table.select_dtypes(["object", "string"]), "category"))


def _without_text_gaps(table):
    table = table.select_dtypes(exclude=["datetime", "datetimetz"])
    texts = table.select_dtypes(["object", "string"])
    gappy = table.select_dtypes("Int64")
    return table.fillna(dict.fromkeys(texts, "unknown")).astype(dict.fromkeys(gappy, float))


def _pipeline(table):
    from sklearn.compose import ColumnTransformer, make_column_selector
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    kinds = OneHotEncoder(handle_unknown="ignore", max_categories=20, sparse_output=False)
    columns = ColumnTransformer(
        [
            ("numbers", numbers, make_column_selector(dtype_include="number")),
            ("kinds", kinds, make_column_selector(dtype_include=["object", "string", "category"])),
            ("flags", "passthrough", make_column_selector(dtype_include="bool")),
        ]
    )
    return make_pipeline(columns, RandomForestClassifier(50, max_depth=8, random_state=0))


def _xgboost(table):
    from xgboost import XGBClassifier

    return XGBClassifier(enable_categorical=True)


def _lightgbm(table):
    from lightgbm import LGBMClassifier

    return LGBMClassifier(verbose=-1)


def _catboost(table):
    from catboost import CatBoostClassifier

    kinds = list(table.select_dtypes(["object", "string", "category"]))
    return CatBoostClassifier(100, cat_features=kinds, verbose=0, allow_writing_files=False)
