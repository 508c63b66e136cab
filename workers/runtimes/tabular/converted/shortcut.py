"""Lets a library's runtime answer from a conversion first, and from the library if that fails."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchline.core.data.tensors import Tensors
from workers.runtimes.base import BuiltIn

if TYPE_CHECKING:
    from workers.runtimes.tabular.converted.conversion import Conversion

# No batch of up to this size is left to the library for speed, so these are the ones to check.
ALWAYS_CONVERTED_ITEMS = 16


class Convertible(BuiltIn):
    """A runtime of tables whose option `converted` may name a conversion of its model.

    The library stays loaded for the steps that were not converted, for `contributions`, for large
    batches if it is faster on them, and to give its own error for a bad item.
    """

    takes_gaps = True
    conversion: "Conversion | None" = None

    def load_conversion(
        self, path: Path, model: Any = None, answer: Callable[[Any, Any], Tensors] | None = None
    ) -> None:
        """Load the conversion, if there is one. The arguments are those of `Host`."""
        if self.options.converted:
            # Other versions do without ONNX Runtime.
            from workers.runtimes.tabular.converted.conversion import read_conversion
            from workers.runtimes.tabular.converted.parts import Host

            self.conversion = read_conversion(self.options.converted, Host(path, model, answer))

    def predict(self, inputs: Tensors) -> Tensors:
        if self.conversion and self.conversion.suits(inputs):
            with suppress(Exception):
                return self.predict_converted(self.conversion, inputs)
        return self.predict_in_library(inputs)

    def predict_converted(self, conversion: "Conversion", inputs: Tensors) -> Tensors:
        return conversion.predict(inputs)

    def predict_in_library(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError
