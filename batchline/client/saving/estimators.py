"""Saves a scikit-learn estimator or pipeline: with skops if that needs no trust, else pickled."""

from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import sklearn
from packaging.requirements import Requirement
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from batchline.client.saving.packages import Packages, environment_of
from batchline.client.saving.pickles import pickle_model
from batchline.client.saving.saved_model import SavedModel, not_a_model, not_fitted
from batchline.core.config.requirements import KNOWN_FRAMEWORKS, needs_trust
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.estimators import estimator_answer
from batchline.core.data.tensors import Array
from batchline.core.errors import Forbidden, InvalidConfig

# Every estimator computes with these, whether or not it holds their objects.
_ALWAYS = {"sklearn", "numpy", "scipy"}


def save(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    _check_fitted(model)
    # scikit-learn's own steps answer alike for a pandas frame.
    polars = hasattr(example, "lazy") and bool(pickle_model(model).own_code)
    copy = _for_serving(model, polars)
    contents = pickle_model(copy)
    modules = _ALWAYS | contents.modules
    if polars:
        if not (find_spec("pandas") and find_spec("pyarrow")):
            raise InvalidConfig("code that reads a polars frame needs `pip install pandas pyarrow`")
        modules |= {"pandas", "polars", "pyarrow"}
    if find_spec("pandas") and any(hasattr(part, "feature_names_in_") for part in contents.parts):
        modules.add("pandas")
    if contents.own_code:
        names = ", ".join(list(dict.fromkeys(contents.own_code))[:20])
        obstacle = f"it holds code of your own: {names}"
    elif _has_safe_skops():
        from batchline.client.saving.skops_files import write_skops

        obstacle = write_skops(copy, folder / "model.skops")
    elif trust_code:
        obstacle = "skops is missing"
    else:
        raise InvalidConfig(
            "saving a scikit-learn model safely needs skops: pip install 'skops>=0.13'. "
            "Without it, pass trust_code=True to send a pickle"
        )
    if not obstacle:
        # Any other module only helped to pickle the model.
        known = {m for m in modules if m.partition(".")[0] in KNOWN_FRAMEWORKS.values()}
        environment = environment_of(known | {"skops"})
    elif trust_code:
        pickle_model(copy, folder / "model.pkl")
        environment = environment_of(modules, with_python=True)
    else:
        raise Forbidden(
            f"the {type(model).__name__} can only be sent as a pickle, since {obstacle}. "
            "Pass trust_code=True to let the server run that code"
        )
    config = VersionConfig("sklearn", {"polars": True} if polars else {}, environment=environment)
    columns = tuple(map(str, getattr(model, "feature_names_in_", ())))
    # LightGBM's stand-ins for no names.
    columns = () if columns[:1] == ("Column_0",) else columns
    answer = partial(estimator_answer, model)
    return SavedModel(config, answer, columns=columns, unread=_unread(copy, columns))


def _unread(model: Any, columns: tuple[str, ...]) -> frozenset[str]:
    """Return the columns that a pipeline's first step drops."""
    while isinstance(model, Pipeline):
        model = model[0]
    if not isinstance(model, ColumnTransformer):
        return frozenset()
    read = {
        position
        for name, step, _ in model.transformers_
        if step != "drop"
        for position in model._transformer_to_input_indices[name]
    }
    return frozenset(name for position, name in enumerate(columns) if position not in read)


def _has_safe_skops() -> bool:
    return bool(find_spec("skops")) and not needs_trust(Requirement(str(Packages().pin("skops"))))


def _check_fitted(model: Any) -> None:
    last = model
    while isinstance(last, Pipeline):
        last = next((s for _, s in reversed(last.steps) if s not in (None, "passthrough")), None)
    if not hasattr(last, "fit"):
        raise not_a_model(model, "a fitted estimator or pipeline")
    if getattr(last, "refit", True) is False and hasattr(last, "cv_results_"):
        raise InvalidConfig("the search kept no model; fit it with refit=True")
    # A class of the user's own need not mark itself as fitted.
    if not Packages().is_local(type(last).__module__):
        try:
            check_is_fitted(last)
        except NotFittedError:
            raise not_fitted(model) from None
    if not (hasattr(model, "predict") or hasattr(model, "transform")):
        raise not_a_model(model, "an estimator that has predict or transform")


def _for_serving(model: Any, polars: bool) -> Any:
    """Return a copy that answers alike, without what is of use only in this process.

    A search becomes its best estimator, since its own record holds times, splits and scorers.
    """
    model = getattr(model, "best_estimator_", model)
    originals = {id(part): part for part in pickle_model(model).parts}
    copy = deepcopy(model, {at: m for at, m in originals.items() if isinstance(m, ModuleType)})
    # The server does not share this process's setting.
    if sklearn.get_config().get("transform_output", "default") != "default":
        getattr(copy, "set_output", dict)(transform="polars" if polars else "pandas")
    for part in pickle_model(copy).parts:
        # The copy shares its functions' global variables with the caller.
        if id(part) in originals:
            continue
        if not polars and getattr(part, "_sklearn_output_config", None) == {"transform": "polars"}:
            part._sklearn_output_config = {"transform": "pandas"}
        if isinstance(part, Pipeline):
            part.memory = None
            part.steps = [(name, getattr(s, "best_estimator_", s)) for name, s in part.steps]
        elif isinstance(part, ColumnTransformer) and hasattr(part, "transformers_"):
            part._columns = [_plain(columns) for columns in part._columns]
            for name in ("transformers", "transformers_"):
                setattr(part, name, [(n, t, _plain(c)) for n, t, c in getattr(part, name)])
        elif hasattr(part, "_stop_words_id"):
            # It is a memory address.
            del part._stop_words_id
        elif isinstance(part, np.ndarray) and part.dtype.names and part.ndim:
            _clear_padding(part)
    return copy


def _clear_padding(records: Array) -> None:
    """Zero the bytes between the fields of a tree's nodes, which hold whatever the memory did."""
    if records.flags.writeable and records.flags.c_contiguous and not records.dtype.hasobject:
        clean = np.zeros(records.shape, records.dtype)
        for name in records.dtype.names or ():
            clean[name] = records[name]
        records.view(np.uint8)[...] = clean.view(np.uint8)


def _plain(columns: Any) -> Any:
    """Return a pandas Index or Series of columns as a list, which skops can save."""
    return np.asarray(columns).tolist() if hasattr(columns, "to_list") else columns
