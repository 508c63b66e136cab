"""Saves a CatBoost model in CatBoost's own format."""

from functools import partial
from pathlib import Path
from typing import Any

import catboost

from batchline.client.saving.packages import environment_of
from batchline.client.saving.saved_model import SavedModel, not_a_model, not_fitted
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.estimators import catboost_answer, catboost_columns

# These differ between two trainings that give the same model.
_RECORDS = ("model_guid", "train_finish_time", "training")


def save(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    if not isinstance(model, catboost.CatBoost):
        raise not_a_model(model, "a CatBoost model")
    if not model.is_fitted():
        raise not_fitted(model)
    copy = model.copy()
    metadata = copy.get_metadata()
    for key in _RECORDS:
        if key in metadata:
            del metadata[key]
    copy.save_model(str(folder / "model.cbm"))
    config = VersionConfig("catboost", environment=environment_of(["catboost"]))
    return SavedModel(config, partial(catboost_answer, model), columns=catboost_columns(model))
