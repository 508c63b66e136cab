"""Runs a folder whose model.py defines one subclass of `batchline.Runtime`."""

import re
import warnings
from pathlib import Path

from batchline.core.errors import InvalidConfig
from batchline.core.interfaces.runtime import Runtime
from batchline.core.interfaces.user_code import shipped_class
from workers.generation.runtime import Generating
from workers.runtimes.base import BuiltIn, Description

# How scikit-learn warns of a pickle from another minor release, whose answers can be wrong.
_OTHER_RELEASE = r"Trying to unpickle .* from version (\d+\.\d+\.)\S+ when using version (?!\1)"
_NAMES_RELEASE = re.compile(r"\s*scikit[-_.]learn\s*[=<>~!]", re.IGNORECASE)


class PythonRuntime(BuiltIn):
    """Loads the user's own runtime class, and passes every batch to it."""

    def load(self, path: Path, device: str) -> None:
        self._refuse_other_releases()
        kind = shipped_class(path, self.model, Runtime)
        # Many a model.py begins by silencing all warnings.
        self._refuse_other_releases()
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

    def _refuse_other_releases(self) -> None:
        """Make such a pickle raise, unless the config names a release. It may lie in an archive."""
        environment = self.config.environment
        if not any(map(_NAMES_RELEASE.match, (environment and environment.requirements) or ())):
            warnings.filterwarnings("error", _OTHER_RELEASE)


RUNTIME = PythonRuntime
