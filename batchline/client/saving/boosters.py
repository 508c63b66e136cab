"""Holds what the savers of the boosting libraries share."""

from typing import Any

import numpy as np

from batchline.core.data.tensors import Array


def both_classes(probabilities: Any) -> Array:
    """Return a column for each class. A booster of two classes gives only the second one's."""
    values = np.asarray(probabilities)
    return np.stack([1 - values, values], axis=1) if values.ndim == 1 else values


def categories_in(example: Any) -> dict[str, list[Any]]:
    """Return the categories of each column of a pandas frame that has the dtype category."""
    dtypes: Any = getattr(example, "dtypes", None)
    return {
        str(name): dtype.categories.tolist()
        for name, dtype in (dtypes.items() if hasattr(dtypes, "items") else ())
        if hasattr(dtype, "categories")
    }
