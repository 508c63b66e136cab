"""Runs any MLflow model through its python_function flavour."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Tensors
from workers.runtimes.base import BuiltIn, Description
from workers.runtimes.tabular.features import count_rows
from workers.runtimes.tabular.releases import check_file

# Read at import.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import mlflow.pyfunc


class MlflowRuntime(BuiltIn):
    """Runs an MLflow model, converting tensors to and from the tables or arrays that it uses."""

    def load(self, path: Path, device: str) -> None:
        folder = (path / self.model).parent
        for file in filter(Path.is_file, sorted(folder.rglob("*"))):
            check_file(file)
        with ExitStack() as checks:
            if find_spec("sklearn"):
                from workers.runtimes.tabular.sklearn_release import same_release

                checks.enter_context(same_release())
            self._model = mlflow.pyfunc.load_model(str(folder))
        self._schema = self._model.metadata.get_input_schema()
        self._declared = [spec.model_name for spec in self.config.signature.outputs]
        if self.config.signature.parameters:
            self.predict = self._predict  # type: ignore[method-assign]

    def describe(self) -> Description:
        return Description(own_code=True)

    def predict(self, inputs: Tensors) -> Mapping[str, Any]:
        return self._predict(inputs, {})

    def _predict(self, inputs: Tensors, parameters: Parameters | None = None) -> Mapping[str, Any]:
        result = self._model.predict(self._data(inputs), params=parameters or None)
        if isinstance(result, list) and result and isinstance(result[0], Mapping):
            result = pandas.DataFrame(result)
        if isinstance(result, pandas.DataFrame):
            names = [str(name) for name in result.columns]
            if len(names) == len(self._declared) and not set(names) & set(self._declared):
                names = self._declared
            columns = (result.iloc[:, position] for position in range(len(names)))
            return dict(zip(names, map(_plain, columns), strict=True))
        if isinstance(result, Mapping):
            return {name: _plain(value) for name, value in result.items()}
        return {next(iter(self._declared), "prediction"): _plain(result)}

    def _data(self, inputs: Tensors) -> Any:
        """Return the inputs in the form that the model asks for: an array, a dict or a table."""
        nulls = np.full(count_rows(inputs), None)
        inputs = {
            spec.model_name: inputs.get(spec.model_name, nulls)
            for spec in self.config.signature.inputs
            if spec.model_name in inputs or spec.nullable
        } or inputs
        schema, arrays = self._schema, list(inputs.values())
        named = schema.has_input_names() if schema else len(arrays) > 1
        if schema.is_tensor_spec() if schema else any(array.ndim > 1 for array in arrays):
            return inputs if named else arrays[0]
        frame = pandas.DataFrame({n: a if a.ndim == 1 else list(a) for n, a in inputs.items()})
        return frame.set_axis(range(len(arrays)), axis=1) if schema and not named else frame


def _plain(column: Any) -> Any:
    """Convert a pandas column to an array, or to a list if it holds objects such as lists."""
    if not isinstance(column, pandas.Series):
        return column
    array = np.asarray(column)
    return array.tolist() if array.dtype == object else array


RUNTIME = MlflowRuntime
