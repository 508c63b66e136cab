"""Defines what a runtime of trees offers so that callers can ask for `contributions`."""

from batchline.core.data.tensors import Array, Tensors

CONTRIBUTIONS = "contributions"
# The parameters that mark the items whose callers asked. A model of trees takes no others.
EXPLAINED = {"with contributions": True}
# Explaining a row can take a hundred times as long as answering it, so those batches are smaller.
MAX_EXPLAINED_ITEMS = 256


class Explaining:
    """A runtime that can say how much each column added to an answer, by its library's own call."""

    def contributions(self, inputs: Tensors) -> Array:
        """Return each item's contributions, the bias last, with an axis for several classes."""
        raise NotImplementedError

    def contributing_columns(self) -> tuple[str, ...] | None:
        """Return the columns' names, or () if they have none. None means that it cannot explain."""
        raise NotImplementedError


def by_class(values: Array, width: int) -> Array:
    """Give LightGBM's contributions for `width` columns an axis for classes, if it has several."""
    return values if values.shape[1] == width + 1 else values.reshape(len(values), -1, width + 1)
