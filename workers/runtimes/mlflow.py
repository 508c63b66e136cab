"""Runs any MLflow model through its python_function flavour."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from msgspec.structs import replace

from batchline.core.config.version_config import STACK
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import Tensors
from workers.runtimes.base import ArtifactTensor, BuiltIn, Description
from workers.runtimes.tabular import guesses
from workers.runtimes.tabular.features import count_rows
from workers.runtimes.tabular.frames import Frames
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
        specs, schema = self.config.signature.inputs, self._schema
        self._enforced = bool(schema and not schema.is_tensor_spec())
        self._frames = Frames(map(_as_enforced, specs) if self._enforced else specs)
        self.takes_gaps = self._enforced or not (schema or any(spec.shape for spec in specs))
        if self.config.signature.parameters:
            self.predict = self._predict  # type: ignore[method-assign]

    def describe(self) -> Description:
        specs = {spec.model_name: spec for spec in self.config.signature.inputs}
        batched = (self.config.batchifier or STACK) == STACK
        if not (self.takes_gaps and batched) or any(spec.shape for spec in specs.values()):
            return Description(own_code=True)
        rows = guesses.real_rows(self.config)
        options = {
            name: guesses.options(spec, guesses.shown_options(name, rows, spec))
            for name, spec in specs.items()
        }
        search = guesses.RowSearch(lambda row: [self._predict(guesses.as_batch(row))], options)
        gaps: set[str] = set()
        # A model of one input is no table's, and may take long over each call.
        if len(specs) > 1 and search.find():
            required = [name for name, spec in specs.items() if spec.required]
            gaps = guesses.may_be_missing(self._predict, guesses.as_batch(search.row), [required])
        inputs = (
            ArtifactTensor(n, omissible=True, nullable=n in gaps, booleans=True) for n in specs
        )
        return Description(tuple(inputs), own_code=True)

    def predict(self, inputs: Tensors) -> Mapping[str, Any]:
        return self._predict(inputs, {})

    def _predict(self, inputs: Tensors, parameters: Parameters | None = None) -> Mapping[str, Any]:
        return self._frames.in_groups(partial(self._call, parameters or None), inputs)

    def _call(self, parameters: Parameters | None, inputs: Tensors) -> Mapping[str, Any]:
        specs = self._frames.specs
        names = [name for name, spec in specs.items() if name in inputs or spec.nullable]
        try:
            result = self._model.predict(self._data(inputs, names or [*inputs]), params=parameters)
        except Exception:
            # MLflow calls a column with gaps optional, though its model may need the column.
            if not (self._enforced and len(names) < len(specs)):
                raise
            result = self._model.predict(self._data(inputs, [*specs]), params=parameters)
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

    def _data(self, inputs: Tensors, names: Sequence[str]) -> Any:
        """Return these inputs in the form that the model asks for: an array, a dict or a table."""
        schema, specs = self._schema, self._frames.specs
        named = schema.has_input_names() if schema else len(names) > 1
        if schema.is_tensor_spec() if schema else any(a.ndim > 1 for a in inputs.values()):
            arrays = {name: inputs.get(name, np.full(count_rows(inputs), None)) for name in names}
            for name in arrays.keys() & specs.keys():
                if specs[name].datatype == "DATETIME":
                    flat = self._frames.column(name, arrays[name].ravel(), 0)
                    arrays[name] = np.asarray(flat, "datetime64[ns]").reshape(arrays[name].shape)
            return arrays if named else arrays[names[0]]
        frame = self._frames.frame(inputs, names)
        if not schema:
            return frame
        for name in specs.keys() & names:
            # MLflow refuses a time in a zone, and a boolean that is NaN.
            if getattr(frame[name].dtype, "tz", None):
                frame[name] = frame[name].dt.tz_localize(None)
            elif specs[name].datatype == "BOOL" and frame[name].hasnans:
                frame[name] = None
        if not named:
            return frame.set_axis(range(len(names)), axis=1)
        return frame.rename(columns={str(label): label for label in schema.input_names()})


def _as_enforced(spec: TensorSpec) -> TensorSpec:
    """Return an input without the dtypes that an MLflow signature would refuse or undo."""
    dtype = spec.dtype if spec.datatype == "DATETIME" and not spec.categorical else None
    return replace(spec, dtype=dtype, categories=())


def _plain(column: Any) -> Any:
    """Convert a pandas column to an array, or to a list if it holds objects such as lists."""
    if not isinstance(column, pandas.Series):
        return column
    array = np.asarray(column)
    if array.dtype != object:
        return array
    # A missing text is None, as an output that is left out. A missing time stays NaT.
    gaps = column.isna() & (column.dtype.kind != "M")
    return column.astype(object).mask(gaps, None).tolist()


RUNTIME = MlflowRuntime
