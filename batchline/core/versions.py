"""Defines the frozen snapshot of a version that the registry gives to web processes and workers."""

from functools import cached_property
from typing import Literal

import msgspec
from msgspec.structs import replace

from batchline.core.config.environment import Lock
from batchline.core.config.version_config import DEFAULT_TIMEOUT_MS, Batching, VersionConfig
from batchline.core.data.signature import Signature
from batchline.core.data.text_extras import EXTRAS
from batchline.core.pipelines.graph import Graph

TABLE_RUNTIMES = ("sklearn", "xgboost", "lightgbm", "catboost", "onnx-table")


class InspectionResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """Holds what a worker learned about a version at registration, beyond its config."""

    caller_signature: Signature = Signature()
    # Why items may not share a batch; empty if they may.
    runs_alone: str = ""
    # Set while it runs alone only because batching could not be tested: the digest of the examples
    # that were tried. A worker repeats the test once they have changed.
    untested_with: str | None = None
    # Why two keys' items do not share a batch by default; empty if they do.
    keys_apart: str = ""
    # Whether it survived dummy inputs, so that a worker may warm it on them.
    takes_dummy_inputs: bool = msgspec.field(default=False, name="takes_seeds")
    # A pipeline's steps, read from its manifest when it was saved.
    graph: Graph | None = None
    # The host's memory that loading and running it adds to a process.
    memory_bytes: int = 0
    # What a process of its own takes besides: the interpreter and the framework. 0 is unknown.
    overhead_bytes: int = 0
    # The GPU's memory that its process holds, with its CUDA context. 0 if inspected on a CPU.
    device_bytes: int = 0
    # What its KV cache, with the prefixes in it, takes besides when it is full.
    cache_bytes: int = 0
    notes: tuple[str, ...] = ()
    # Its items join a rolling batch one by one, and can be streamed.
    rolling: bool = False
    # Whose packages it was inspected on. None for a version from before there were environments.
    inspected_in: Literal["worker", "environment"] | None = None
    # What it was inspected on in an environment. Any other version gets a lock from the first
    # worker whose own packages do not fit it, and only such workers use that lock.
    lock: Lock | None = None
    # The inputs, outputs and parameters that an upgrade added to its signature.
    gained: tuple[str, ...] = ()
    # Set for a pipeline from before that upgrade, in which those names could clash.
    ignores_gains: bool = False


def why_keys_apart(batching: Batching, inspection: InspectionResult) -> str:
    """Return why two keys' items never share a batch, or "" if they may."""
    if batching.across_keys is None:
        return inspection.keys_apart
    return "" if batching.across_keys else "its config says `across_keys: false`"


class Version(msgspec.Struct, frozen=True, dict=True):
    """A frozen snapshot of a version, with all that is needed to check and run its items.

    `uid` names the version in Redis, where numbers from another database could collide.
    """

    uid: str
    model: str
    number: int
    config: VersionConfig
    inspection: InspectionResult = InspectionResult()
    trusted: bool = False

    def __str__(self) -> str:
        return f"{self.model}@{self.number}"

    @cached_property
    def signature(self) -> Signature:
        """Return what callers send and receive. The model's own signature is `config.signature`."""
        return self.inspection.caller_signature

    @cached_property
    def reporting_signature(self) -> Signature:
        """Return the signature, with the extras that the language routes ask its translator for.

        The stored one is left as it is, since a further output could clash in a stored pipeline.
        """
        own, translator = self.signature, self.config.translator
        if not translator or translator.name not in EXTRAS:
            return own
        outputs, parameters = EXTRAS[translator.name]
        return replace(
            own,
            outputs=(*(spec for spec in own.outputs if spec not in outputs), *outputs),
            parameters=(*(spec for spec in own.parameters if spec not in parameters), *parameters),
        )

    @cached_property
    def whole_tensors(self) -> bool:
        """Return whether the model has no batch axis, so that no route adds or removes one."""
        return self.config.batchifier is not None and self.config.batchifier.name == "none"

    @cached_property
    def constant_cost(self) -> bool:
        """Return whether the model has a batch axis, and spends about as long on every item."""
        config = self.config
        return (
            config.runtime in ("onnx", *TABLE_RUNTIMES)
            and (config.translator is None or config.translator.name == "raw")
            and not any(-1 in spec.shape for spec in config.signature.inputs)
            and not self.whole_tensors
            and not self.axis_in_doubt
        )

    @cached_property
    def axis_in_doubt(self) -> bool:
        """Return whether the model's rows affect each other, and nothing says that they are items.

        Its first axis may count time steps. Registration then leaves the batchifier unset, as it
        does until batching has been tested.
        """
        tested = self.inspection.untested_with is None
        return self.config.batchifier is None and tested and bool(self.inspection.runs_alone)

    @cached_property
    def mixes_keys(self) -> bool:
        """Return whether the items of two API keys may share a batch."""
        return not why_keys_apart(self.config.batching, self.inspection)

    @cached_property
    def timeout_ms(self) -> int:
        """Return the timeout for a waiting caller who sets none."""
        return self.config.batching.timeout_ms or DEFAULT_TIMEOUT_MS

    @cached_property
    def max_items(self) -> int:
        """Return the most items that one call of the model may hold."""
        alone = self.inspection.runs_alone or self.inspection.rolling or self.whole_tensors
        return 1 if alone else int(self.config.batching.max_items)
