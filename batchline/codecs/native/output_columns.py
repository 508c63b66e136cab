"""Names the elements of a version's outputs, so that a client can lay results out as a table."""

from collections.abc import Sequence

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import FLOATS

# With this request header, a reply has the field `columns`.
COLUMNS_HEADER = "batchline-columns"


def output_columns(signature: Signature, asked: Sequence[str]) -> dict[str, list[str]]:
    """Return the names of each output's elements in row-major order, or none if it has none.

    The outputs are those `asked` for or, by default, those that every item gets.
    """
    specs = {spec.name: spec for spec in signature.all_outputs}
    names = asked or [spec.name for spec in signature.outputs if not spec.optional]
    return {name: _element_names(specs[name]) for name in names if name in specs}


def _element_names(spec: TensorSpec) -> list[str]:
    if spec.columns and len(spec.shape) == 2:
        labels = spec.classes or range(spec.shape[0])
        return [f"{label}_{column}" for label in labels for column in spec.columns]
    if spec.columns:
        return list(spec.columns)
    if spec.datatype in FLOATS and spec.shape == (len(spec.classes),):
        return [str(label) for label in spec.classes]
    if spec.name == "probabilities" and len(spec.shape) == 1:
        return [str(at) for at in range(spec.shape[0])]
    return []
