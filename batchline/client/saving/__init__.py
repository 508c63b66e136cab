"""Saves a model that is in memory, in the safest format that holds all of it."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from batchline.client.saving.saved_model import SavedModel
from batchline.core.data.checks import listed
from batchline.core.errors import InvalidConfig

__all__ = ["SavedModel", "save_model"]

# A class's library, and the module here that saves it. A class may derive from several libraries'
# classes, and the first that is listed decides. No library is imported before a model needs it.
_SAVERS = {
    "xgboost": "xgboost_models",
    "lightgbm": "lightgbm_models",
    "catboost": "catboost_models",
    "sentence_transformers": "sentence_models",
    "transformers": "transformers_models",
    "sklearn": "estimators",
    "torch": "torch_modules",
}


def save_model(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    """Write the model's files into `folder`. The model is left as it was.

    Raise InvalidConfig if it cannot be saved, and Forbidden if that needs `trust_code`.
    """
    # A transformers model may come paired with its tokenizer.
    paired = isinstance(model, tuple) and len(model) == 2
    kind = type(model[0] if paired else model)
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    library = next((name for name in _SAVERS if name in libraries), None)
    if library is None or (paired and library != "transformers"):
        given = (
            f"the class {model.__name__}"
            if isinstance(model, type)
            else f"a {type(model).__name__}"
        )
        raise InvalidConfig(
            f"cannot register {given}; give a path, or a fitted model of scikit-learn, XGBoost, "
            "LightGBM, CatBoost, PyTorch, transformers or sentence-transformers"
        )
    saver = import_module(f"{__name__}.{_SAVERS[library]}")
    saved: SavedModel = saver.save(model, folder, example, trust_code)
    return _on_own_columns(saved, example) if hasattr(example, "columns") else saved


def _on_own_columns(saved: SavedModel, example: Any) -> SavedModel:
    """Let the model answer rows of a frame that has further columns, or has them in any order."""
    if not saved.columns:
        return saved
    # LightGBM records a space as an underscore.
    labels = {str(label).replace(" ", "_"): label for label in example.columns}
    labels |= {str(label): label for label in example.columns}
    if absent := [name for name in saved.columns if name not in labels]:
        raise InvalidConfig(f"it lacks columns that the model has: {listed(absent)}", "example")
    own = [labels[name] for name in saved.columns]
    return replace(saved, columns=tuple(map(str, own)), answer=lambda rows: saved.answer(rows[own]))
