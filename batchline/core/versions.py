"""Frozen views of a version, which cross from the registry to the edges and the workers."""

from functools import cached_property

import msgspec
from msgspec.structs import replace

from batchline.core.config.version_config import DEFAULT_TIMEOUT_MS, Batching, VersionConfig
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.pipelines.graph import Graph

# How the `text-embedding` translator says that it cut a text.
TRUNCATED = TensorSpec("truncated", "BOOL", (), optional=True)
REPORT_TRUNCATION = ParameterSpec(
    "report_truncation", "boolean", False, description="Also return truncated"
)


class InspectionResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a worker learned at registration, beyond the completed config."""

    caller_signature: Signature = Signature()
    # Why items may not share a batch; empty if they may.
    runs_alone: str = ""
    # Set while it runs alone only because batching could not be tested: the digest of the examples
    # that were tried. A worker repeats the test once they have changed.
    untested_with: str | None = None
    # Why two keys' items do not share a batch by default; empty if they do.
    keys_apart: str = ""
    # Whether it survived seeded inputs, so that a worker may warm it on them.
    takes_dummy_inputs: bool = msgspec.field(default=False, name="takes_seeds")
    # A pipeline's steps, read from its manifest when it was saved.
    graph: Graph | None = None
    memory_bytes: int = 0
    notes: tuple[str, ...] = ()
    # Its items join a rolling batch one by one, and can be streamed.
    rolling: bool = False


def why_keys_apart(batching: Batching, inspection: InspectionResult) -> str:
    """Say why two keys' items never share a batch, or return "" if they may."""
    if batching.across_keys is None:
        return inspection.keys_apart
    return "" if batching.across_keys else "its config says `across_keys: false`"


class Version(msgspec.Struct, frozen=True, dict=True):
    """`uid` names the version in Redis, where numbers from another database could collide."""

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
        """What callers send and receive. The model's own is `config.signature`."""
        return self.inspection.caller_signature

    @cached_property
    def reporting_signature(self) -> Signature:
        """The signature, with `truncated` and its parameter if an embedder was stored without.

        The stored one is left as it is, since a further output could clash in a stored pipeline.
        """
        own, translator = self.signature, self.config.translator
        if not translator or translator.name != "text-embedding" or TRUNCATED in own.outputs:
            return own
        parameters = (*own.parameters, REPORT_TRUNCATION)
        return replace(own, outputs=(*own.outputs, TRUNCATED), parameters=parameters)

    @cached_property
    def whole_tensors(self) -> bool:
        """True if the model has no batch axis: no axis is added or removed on any route."""
        return self.config.batchifier is not None and self.config.batchifier.name == "none"

    @cached_property
    def constant_cost(self) -> bool:
        """Whether every item takes the model about the same time, and it has a batch axis."""
        config = self.config
        return (
            config.runtime in ("onnx", "sklearn", "xgboost", "lightgbm")
            and (config.translator is None or config.translator.name == "raw")
            and not any(-1 in spec.shape for spec in config.signature.inputs)
            and not self.whole_tensors
            and not self.axis_in_doubt
        )

    @cached_property
    def axis_in_doubt(self) -> bool:
        """Whether the model's rows affect each other, and nothing says that they are items.

        Its first axis may count time steps. Registration then leaves the batchifier unset, as it
        does until batching has been tested.
        """
        tested = self.inspection.untested_with is None
        return self.config.batchifier is None and tested and bool(self.inspection.runs_alone)

    @cached_property
    def mixes_keys(self) -> bool:
        """Whether the items of two keys may share a batch."""
        return not why_keys_apart(self.config.batching, self.inspection)

    @cached_property
    def timeout_ms(self) -> int:
        """The deadline of a waiting caller who names none."""
        return self.config.batching.timeout_ms or DEFAULT_TIMEOUT_MS

    @cached_property
    def max_items(self) -> int:
        """The most items that one call of the model may hold."""
        alone = self.inspection.runs_alone or self.inspection.rolling or self.whole_tensors
        return 1 if alone else self.config.batching.max_items
