"""Runs a model of a table whose steps are all converted, without the library that trained it."""

from pathlib import Path

from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig
from workers.runtimes.base import BuiltIn, Description
from workers.runtimes.tabular.converted.conversion import read_conversion
from workers.runtimes.tabular.converted.parts import Host
from workers.runtimes.tabular.features import blame_gaps


class OnnxTableRuntime(BuiltIn):
    """Runs a conversion on one core. It loads no code, and needs neither pandas nor scipy."""

    takes_gaps = True

    def load(self, path: Path, device: str) -> None:
        self._conversion = read_conversion(self.model, Host(path))

    def describe(self) -> Description:
        signature = self.config.signature
        if not (signature.inputs and signature.outputs):
            problem = "a converted model needs the signature of the version that it was made from"
            raise InvalidConfig(problem, "signature")
        return Description()

    def predict(self, inputs: Tensors) -> Tensors:
        try:
            return self._conversion.predict(inputs)
        except ValueError as error:
            blame_gaps(error, self.config, inputs)
            raise

    def gives_probabilities(self, output: str) -> bool:
        return output == "probabilities"


RUNTIME = OnnxTableRuntime
