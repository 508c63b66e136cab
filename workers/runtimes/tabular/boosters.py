"""Holds what the runtimes of XGBoost and LightGBM share: inputs, and a classifier's outputs."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from batchline.core.data.tensors import TEXTS, Array, Datatype, Tensors, datatype_of
from batchline.core.errors import InvalidConfig
from batchline.core.versions import Version
from workers.runtimes.base import ArtifactTensor, Description, Reference
from workers.runtimes.tabular import features
from workers.runtimes.tabular.converted.shortcut import Convertible
from workers.runtimes.tabular.features import Features

if TYPE_CHECKING:
    from workers.runtimes.tabular.converted.conversion import Conversion

_CLASSES = "runtime_options.classes"


class BoosterRuntime(Convertible):
    """The base class of the XGBoost and LightGBM runtimes.

    A subclass's `load` sets `features` and `classifies`, and calls `name_classes` and
    `load_conversion`. A conversion stands in for `run`.
    """

    library: ClassVar[str]
    features: Features
    classifies: bool

    def run(self, matrix: Array) -> Array:
        """Return predictions, or a classifier's probabilities, for rows of numbers and codes."""
        raise NotImplementedError

    def run_library(self, data: Any) -> Tensors:
        """Return the outputs as the library's users get them, from a DataFrame or an array."""
        raise NotImplementedError

    def name_classes(self, recorded: Sequence[Any] = ()) -> None:
        """Set the classes: from the options, else the signature, else those the file `recorded`."""
        outputs = self.config.signature.outputs
        in_signature = next((spec.classes for spec in outputs if spec.classes), ())
        self.classes = np.array(self.options.classes or in_signature or recorded)
        # A stored version's signature may call the index `label`.
        named = self.classes.size or any(spec.model_name == "label" for spec in outputs)
        self._likeliest = "label" if named else "class_index"

    def predict_converted(self, conversion: "Conversion", inputs: Tensors) -> Tensors:
        return self.outputs(conversion.run(self.features.matrix(inputs))["prediction"])

    def predict_in_library(self, inputs: Tensors) -> Tensors:
        return self.outputs(self.run(self.features.matrix(inputs)))

    def outputs(self, values: Array) -> Tensors:
        if not self.classifies:
            return {"prediction": values}
        if values.ndim == 1:
            values = np.stack([1 - values, values], axis=1)
        best = values.argmax(axis=1)
        likeliest = self.classes[best] if self.classes.size else best
        return {self._likeliest: likeliest, "probabilities": values}

    def describe(self) -> Description:
        self.features.check_declared(self.config)
        values = self.run(np.zeros((2, self.features.width)))
        count = (2 if values.ndim == 1 else values.shape[1]) if self.classifies else 0
        notes = self._check_classes(count)
        classes = tuple(self.classes.tolist())
        outputs = [
            replace(_tensor(*pair), classes=classes) for pair in self.outputs(values).items()
        ]
        inputs, examples = self.features.describe(), self.features.examples(self.config)
        return Description(inputs, tuple(outputs), examples=examples, notes=notes)

    def _check_classes(self, count: int) -> tuple[str, ...]:
        """Raise InvalidConfig if the classes do not fit; return a note if they are unknown."""
        if self.classes.size:
            if not self.classes.size == len(set(self.classes.tolist())) == count:
                raise InvalidConfig(f"the model has {count} different classes", _CLASSES)
        elif count and features.is_raw(self.config):
            cure = (
                "the file does not record its classes. To get `label`, register it with "
                f"`runtime_options: {{classes: [...]}}`, listing the {count} of `model.classes_`"
            )
            expected = any("label" in example.outputs for example in self.config.examples)
            if expected or self._likeliest == "label":
                raise InvalidConfig(cure, _CLASSES)
            return (f"The output class_index counts from 0, since {cure}.",)
        return ()

    def gives_probabilities(self, output: str) -> bool:
        return output == "probabilities"

    def reference(self, version: Version, path: Path) -> Reference | None:
        if not (self.features.row or find_spec("pandas")):
            return None
        return features.reference(
            self.library, version, lambda inputs: self.run_library(self._as_in_training(inputs))
        )

    def _as_in_training(self, inputs: Tensors) -> Any:
        if self.features.row:
            return inputs[self.features.row].astype(np.float64)
        import pandas

        frame = pandas.DataFrame({n: inputs.get(n, [np.nan]) for n in self.features.names})
        for name, values in self.features.categories.values.items():
            # Where the library accepts unknown categories, it matches them up itself.
            known = values if name in self.features.categories.closed else None
            frame[name] = pandas.Categorical(frame[name], known)
        return frame


def _tensor(name: str, array: Array) -> ArtifactTensor:
    datatype = cast(Datatype, datatype_of(array))
    also = () if datatype in TEXTS else features.NUMBERS
    return ArtifactTensor(name, datatype, (-1, *array.shape[1:]), also=also)
