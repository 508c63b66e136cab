"""Defines the base class of the built-in runtimes, and how they describe an artifact."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchline.core.config.version_config import Choice, Example, VersionConfig
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Datatype, Tensors
from batchline.core.interfaces.runtime import Runtime
from batchline.core.versions import Version
from workers.generation.runtime import Generating


@dataclass(frozen=True)
class ArtifactTensor:
    """An input or output as the artifact states it. None is what the artifact does not say."""

    name: str
    datatype: Datatype | None = None
    # The whole shape, batch axis included; -1 is any length.
    shape: tuple[int, ...] | None = None
    min: int | float | None = None
    max: int | float | None = None
    # Part of the signature only if the config declares it.
    on_request: bool = False
    # Whether a config may make it optional with no default.
    omissible: bool = False
    # Other datatypes that a config may declare for it.
    also: tuple[Datatype, ...] = ()
    # These go into the signature; see `TensorSpec`.
    nullable: bool = False
    columns: tuple[str, ...] = ()
    classes: tuple[str | int | float | bool, ...] = ()
    not_missing: tuple[str, ...] = ()
    booleans: bool = False
    digits: bool = False
    ignored: bool = False
    dtype: str | None = None
    zone: str | None = None
    categories: tuple[str | int | float | bool, ...] = ()


@dataclass(frozen=True)
class Description:
    """What an artifact says of itself, which inspection completes the config from.

    Empty inputs or outputs mean that the artifact does not name them. The translator, batchifier
    and examples are suggestions, which the config overrides.
    """

    inputs: tuple[ArtifactTensor, ...] = ()
    outputs: tuple[ArtifactTensor, ...] = ()
    translator: Choice | None = None
    batchifier: Choice | None = None
    examples: tuple[Example, ...] = ()
    runs_alone: str = ""
    # Whether the artifact calls the first axis of its inputs the batch.
    names_batch_axis: bool = False
    # The largest batch that the model takes, if it has a limit.
    max_items: int | None = None
    # Whether the model holds its owner's code, which no test can show to keep items apart.
    own_code: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reference:
    """The model as its own library runs it. Inspection compares the served answers with it.

    `answer` takes one item's inputs and parameters as a caller sends them, with no batch axis. It
    returns the outputs that can be compared, by the caller's names.
    """

    # How a message names it, such as "SentenceTransformer.encode".
    name: str
    answer: Callable[[Tensors, Parameters], Mapping[str, Any]]


class BuiltIn(Runtime):
    """The base class of the runtimes that come with batchline.

    `model` is the model's file, relative to the folder that `load` gets. `config` is the user's at
    inspection, and the completed one on later loads.
    """

    # Set by `generate_with`, for a model that generates text.
    generating: Generating | None = None
    # Whether `predict` takes a masked array for a nullable input that some items lack.
    takes_gaps = False
    # Whether a batch goes to `predict_each`, so that its items are neither padded nor joined.
    per_item = False
    # Whether its engine gives each item state of its own, so that trials would find only rounding.
    keeps_items_apart = False

    def __init__(
        self, options: Any, model: str, config: VersionConfig, trusted: bool = False
    ) -> None:
        self.trusted = trusted
        self.options = options
        self.model = model
        self.config = config
        # It can be edited while the version is loaded, so the executor keeps it current.
        self.run_timeout_ms = config.batching.run_timeout_ms

    def predict_each(self, items: Sequence[Tensors]) -> list[Any]:
        """Return what `predict` does for each of these batches of one item."""
        return [self.predict(item) for item in items]

    def describe(self) -> Description:
        """Return what the artifact says of itself. Only inspection calls this, after `load`."""
        return Description()

    def reference(self, version: Version, path: Path) -> Reference | None:
        """Return the library's own way to run the model, if any. Only inspection calls this."""
        return None

    def gives_probabilities(self, output: str) -> bool:
        """Return whether the graph shows that this output comes from a softmax or a sigmoid."""
        return False

    def generate_with(self, generating: Generating) -> None:
        """Let `generating` supply the version's signature and run its items. Call it in `load`."""
        self.generating = generating
        self.predict = generating.predict  # type: ignore[assignment, method-assign]
