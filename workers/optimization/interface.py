"""Defines what a converter gets, and the candidates that it gives.

A converter only writes files. Each candidate is then inspected, loaded, checked and measured as any
version would be, in a process that has none of the converter's packages.
"""

import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from batchline.core.config.version_config import VersionConfig
from batchline.core.data.tensors import Tensors
from batchline.core.versions import Version
from workers.execution.executor import Executor

# One item's inputs as a caller sends them in JSON, by the caller's names. None is a gap.
Inputs = Mapping[str, Any]


class Unfit(Exception):
    """A converter or a candidate does not fit the model. The report shows the message.

    It must quote no value of a row. Of any other exception, only the class is shown.
    """


@dataclass(frozen=True)
class Original:
    """The version to convert, loaded in its own environment. Converters leave it unchanged."""

    version: Version
    folder: Path
    device: str
    # Its `runtime` holds the loaded model, and its `translator` the translator.
    executor: Executor
    # Up to 256 items that it answers, real ones first. There is at least one.
    rows: Sequence[Inputs]
    # The same items as `runtime.predict` takes them: translated, and in batches of up to 16.
    batches: Sequence[Tensors]
    allow_loss: bool

    def copy_files(self, target: Path, leave_out: Collection[str] = ()) -> None:
        """Copy the version's files, such as its translator's, but for these relative paths."""
        for file in self.folder.rglob("*"):
            name = file.relative_to(self.folder).as_posix()
            if file.is_file() and name not in leave_out:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target / name)


@dataclass(frozen=True)
class Converted:
    """The config of a candidate whose files are written, and what the report should say of it."""

    # The original's, with what must differ replaced. Callers must get the same signature.
    config: VersionConfig
    # Sentences such as "The step 'clean' stays in scikit-learn." They quote no value of a row.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidate:
    """One way to serve the model faster."""

    # Short, and unique for the model. "onnx-int8" is a variant of "onnx", and falls with it.
    name: str
    # Writes a version's files into an empty folder, or raises Unfit.
    write: Callable[[Path], Converted]
    # Whether it gives up precision by design. It is then written only if loss is allowed.
    lossy: bool = False


class Converter(Protocol):
    """A module that converts the models of one or more runtimes."""

    def candidates(self, original: Original) -> Iterable[Candidate]:
        """Name the candidates, the exact ones first, and leave the work to their `write`."""

    def probes(self, original: Original) -> Iterable[Inputs]:
        """Make up items on which a conversion could go wrong, such as at a tree's thresholds."""


@dataclass(frozen=True)
class ConverterKind:
    """Describes a converter to the worker, which never imports it."""

    # The full name of the module that is the `Converter`.
    module: str
    # What it imports beyond the version's own packages. Those that the version's environment lacks
    # are installed beside it, for the conversion alone, at releases that fit the ones it has.
    packages: tuple[str, ...] = ()
