"""Defines a converted model, and its file."""

from typing import Any

import msgspec
import numpy as np

from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig
from workers.runtimes.tabular.converted.data import CellColumns
from workers.runtimes.tabular.converted.estimators import LastStep
from workers.runtimes.tabular.converted.parts import Host
from workers.runtimes.tabular.converted.transformers import Serial
from workers.runtimes.tabular.features import count_rows

FORMAT = 1
# A larger batch runs in parts, since its encoded categories take a dense matrix.
_MOST_ROWS = 1024


class Conversion(msgspec.Struct, dict=True, omit_defaults=True):
    """A model of a table as a series of steps. Its file is this struct in MessagePack."""

    format: int
    transformer: Serial
    estimator: LastStep
    # The inputs that are its columns, or the one input that holds a row of numbers.
    columns: list[str] = []
    row: str | None = None
    # The columns whose gaps were None in training, and not NaN.
    none_is_missing: list[str] = []
    # Whether it needs the data that the library would get, and cannot take a batch's inputs.
    takes_frame: bool = False
    # Where the library is loaded too, it runs any larger batch, since it is faster there.
    most_rows: int | None = None

    def open(self, host: Host) -> None:
        self._gaps = [None if name in self.none_is_missing else np.nan for name in self.columns]
        self.transformer.open(host)
        self.estimator.open(host)

    def suits(self, inputs: Tensors) -> bool:
        return self.most_rows is None or count_rows(inputs) <= self.most_rows

    def run(self, data: Any) -> Tensors:
        """Return the outputs for what the library would get. Raise ValueError where it would."""
        return self.estimator.run(self.transformer.run(data))

    def predict(self, inputs: Tensors) -> Tensors:
        """Do the same for a batch's inputs."""
        if (rows := count_rows(inputs)) > _MOST_ROWS:
            parts = [
                self.predict({name: array[at : at + _MOST_ROWS] for name, array in inputs.items()})
                for at in range(0, rows, _MOST_ROWS)
            ]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if self.row:
            return self.run(inputs[self.row])
        return self.run(CellColumns(list(map(inputs.get, self.columns)), self._gaps, rows))


class _Header(msgspec.Struct):
    format: int


def read_conversion(name: str, host: Host) -> Conversion:
    """Load the conversion in one of a version's files."""
    file = host.folder / name
    if not (file.resolve().is_relative_to(host.folder.resolve()) and file.is_file()):
        raise InvalidConfig(f"the version has no file {name!r}", "runtime_options.converted")
    content = file.read_bytes()
    try:
        if (found := msgspec.msgpack.decode(content, type=_Header).format) != FORMAT:
            problem = f"it has format {found}, and this release of batchline reads {FORMAT}"
            raise InvalidConfig(problem, name)
        conversion = msgspec.msgpack.decode(content, type=Conversion)
        conversion.open(host)
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise InvalidConfig(f"not a file that batchline optimize wrote: {error}", name) from error
    return conversion
