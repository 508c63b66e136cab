"""Runs a folder whose model.py defines one subclass of `batchline.Runtime`."""

from pathlib import Path

from batchline.core.errors import InvalidConfig
from batchline.core.interfaces.runtime import Runtime
from batchline.core.interfaces.user_code import shipped_class
from workers.generation.runtime import Generating
from workers.runtimes.base import BuiltIn, Description


class PythonRuntime(BuiltIn):
    """Loads the user's own runtime class, and passes every batch to it."""

    def load(self, path: Path, device: str) -> None:
        kind = shipped_class(path, self.model, Runtime)
        if kind.predict is Runtime.predict:
            raise InvalidConfig(f"{kind.__name__} must define predict(self, inputs)", self.model)
        model = kind()
        model.load(path, device)
        # Not wrapped, so that the executor sees whether it takes `parameters`.
        self.predict = model.predict  # type: ignore[method-assign]
        if isinstance(model, Generating):
            self.generate_with(model)

    def describe(self) -> Description:
        return Description(own_code=True)


RUNTIME = PythonRuntime
