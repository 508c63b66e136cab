"""Reads a Seldon Core 2 Pipeline manifest into a graph."""

import re
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from batchline.core.config.options import Options, parse_options
from batchline.core.config.version_config import DAY_MS, read_yaml
from batchline.core.errors import InvalidConfig, NotFound, TooLarge
from batchline.core.names import parse_ref
from batchline.core.pipelines.graph import REQUEST, Graph, Join, JoinKind, Selection, Source, Step

MAX_MANIFEST_BYTES = 2**20
MAX_STEPS = 256

_Window = Annotated[int, Meta(ge=0, le=DAY_MS)]
_Text = Annotated[str, Meta(min_length=1, max_length=512)]
_References = Annotated[tuple[_Text, ...], Meta(max_length=1024)] | None
_STEP_NAME = re.compile(r"[A-Za-z0-9_@-]{1,128}")
_DOCUMENT_START = re.compile(rb"^---[ \t]*(?:#.*)?\r?$", re.MULTILINE)


class _Batch(Options, frozen=True, rename="camel"):
    size: int | None = None
    window_ms: int | None = None
    rolling: bool | None = None


class _Dataflow(Options, frozen=True, rename="camel"):
    clean_topics_on_delete: bool | None = None


class _ManifestStep(Options, frozen=True, rename="camel"):
    name: _Text
    # Not Seldon's, where a step's name is its model's.
    model: _Text | None = None
    inputs: _References = None
    tensor_map: dict[_Text, _Text] | None = None
    inputs_join_type: JoinKind | None = None
    join_window_ms: _Window | None = None
    triggers: _References = None
    triggers_join_type: JoinKind | None = None
    batch: _Batch | None = None


class _ManifestOutput(Options, frozen=True, rename="camel"):
    steps: _References = None
    steps_join: JoinKind | None = None
    join_window_ms: _Window | None = None
    tensor_map: dict[_Text, _Text] | None = None


class _Spec(Options, frozen=True, rename="camel"):
    steps: Annotated[tuple[_ManifestStep, ...], Meta(min_length=1, max_length=MAX_STEPS)]
    output: _ManifestOutput | None = None
    input: dict[str, Any] | None = None
    dataflow: _Dataflow | None = None
    allow_cycles: bool | None = None
    max_step_revisits: int | None = None


class _PipelineManifest(Options, frozen=True, rename="camel"):
    spec: _Spec
    kind: Literal["Pipeline"] = "Pipeline"
    api_version: str = ""
    metadata: dict[str, Any] | None = None
    status: Any = None


def read_manifest(text: bytes, name: str) -> tuple[Graph, tuple[str, ...]]:
    """Return a manifest's graph, and notes on the parts that have no effect here.

    `name` is the model that is being registered.
    """
    document, notes = _only_pipeline(text)
    manifest = parse_options(document, _PipelineManifest)
    spec = manifest.spec
    if spec.input:
        raise InvalidConfig(
            "feeds from other pipelines (externalInputs, externalTriggers) are not supported; "
            "name the other pipeline as a step",
            "spec.input",
        )
    own_name = str((manifest.metadata or {}).get("name") or name)
    reader = _ManifestReader(_step_names(spec.steps, own_name), own_name, name)
    steps = _in_order([reader.step(step) for step in spec.steps])
    if spec.allow_cycles:
        raise InvalidConfig("cycles are not supported; remove this key", "spec.allowCycles")
    output = spec.output
    if output is None or not output.steps:
        raise InvalidConfig("missing; name the steps that answer the caller", "spec.output.steps")
    selections = reader.selections(output.steps, output.tensor_map or {}, "output")
    notes += tuple(
        f"The `batch` of step {step.name} has no effect: every step's items are batched with "
        "its model's other traffic."
        for step in spec.steps
        if step.batch is not None
    )
    join = Join(selections, output.steps_join or "inner", output.join_window_ms or 0)
    return Graph(steps, join), notes


def with_refs(text: bytes, refs: Mapping[str, str]) -> Any:
    """Return a valid manifest as plain data, with each step that calls a key calling its value."""
    document = _only_pipeline(text)[0]
    for step in document["spec"]["steps"]:
        if ref := refs.get(without_suffix(step.get("model") or step["name"])):
            step["model"] = ref
    return document


def without_suffix(name: str) -> str:
    """Remove `.pipeline` or `.model` from a name. Unlike in Seldon, both share one namespace."""
    return name.removesuffix(".pipeline").removesuffix(".model")


def _only_pipeline(text: bytes) -> tuple[Any, tuple[str, ...]]:
    """Return the file's one Pipeline document. Kubernetes files often hold its models too."""
    if len(text) > MAX_MANIFEST_BYTES:
        raise TooLarge(f"larger than {MAX_MANIFEST_BYTES} bytes", "manifest")
    parts = _DOCUMENT_START.split(text, maxsplit=2 * MAX_STEPS)
    documents, lines = [], 0
    for part in parts:
        # Blank lines keep the file's line numbers in messages.
        documents.append(read_yaml(b"\n" * lines + part, "manifest"))
        lines += part.count(b"\n")
    given = [document for document in documents if document is not None]
    found = [
        document
        for document in given
        if isinstance(document, dict)
        and document.get("kind", "spec" in document and "Pipeline") == "Pipeline"
    ]
    if len(found) != 1:
        raise InvalidConfig(
            f"expected one document with `kind: Pipeline`, found {len(found)}; a version's config "
            "goes in --config",
            "manifest",
        )
    note = "Only the manifest's Pipeline was read; its models are registered separately."
    return found[0], (note,) if len(given) > 1 else ()


def _step_names(steps: Sequence[_ManifestStep], pipeline: str) -> list[str]:
    names: list[str] = []
    for index, step in enumerate(steps):
        place = f"spec.steps[{index}].name"
        if not _STEP_NAME.fullmatch(step.name):
            raise InvalidConfig("expected up to 128 letters, digits, '_', '-' or '@'", place)
        if step.name == pipeline:
            raise InvalidConfig(f"the step {step.name} is named like the pipeline", place)
        if step.name in names:
            raise InvalidConfig(
                f"two steps are named {step.name}; to use a model twice, give each step a name "
                "of its own and set `model`",
                place,
            )
        names.append(step.name)
    return names


class _ManifestReader:
    def __init__(self, steps: Sequence[str], *pipeline_names: str) -> None:
        self._steps = steps
        self._pipeline_names = pipeline_names

    def step(self, step: _ManifestStep) -> Step:
        place = f"step {step.name}"
        ref = without_suffix(step.model or step.name)
        try:
            parse_ref(ref)
        except NotFound as error:
            raise InvalidConfig(error.message, place) from None
        if step.batch and step.batch.rolling:
            problem = "batch.rolling is not supported, since a step sees each item once; remove it"
            raise InvalidConfig(problem, place)
        references = step.inputs or self._pipeline_names[:1]
        window = step.join_window_ms or 0
        inputs = self.selections(references, step.tensor_map or {}, place)
        triggers = self.selections(step.triggers or (), {}, place)
        return Step(
            step.name,
            ref,
            Join(inputs, step.inputs_join_type or "inner", window),
            Join(triggers, step.triggers_join_type or "inner", window),
        )

    def selections(
        self, references: Sequence[str], tensor_map: Mapping[str, str], place: str
    ) -> tuple[Selection, ...]:
        """Parse references and a tensorMap into one selection for each source."""
        groups: dict[Source, Selection] = {}
        for reference in dict.fromkeys(references):
            source, tensor = self._reference(reference, place)
            old = groups.get(source, Selection(source))
            if tensor:
                groups[source] = replace(old, tensors=tuple(dict.fromkeys((*old.tensors, tensor))))
            else:
                groups[source] = replace(old, whole=True)
        for reference, new_name in tensor_map.items():
            source, tensor = self._reference(reference, f"{place}, tensorMap")
            taken = groups.get(source)
            if not (tensor and taken and (taken.whole or tensor in taken.tensors)):
                raise InvalidConfig(
                    f"tensorMap renames {reference}, which is not a tensor that it takes; write "
                    "STEP.outputs.TENSOR, of one of its sources",
                    place,
                )
            groups[source] = replace(taken, renames=taken.renames | {tensor: new_name})
        return tuple(groups.values())

    def _reference(self, text: str, place: str) -> tuple[Source, str]:
        own = self._pipeline_names[0]
        # Kubernetes allows dots in the pipeline's own name.
        head = own if f"{text}.".startswith(f"{own}.") else text.partition(".")[0]
        side, _, tensor = text[len(head) + 1 :].partition(".")
        if head in self._steps and side in ("", "inputs", "outputs"):
            return Source(head, "inputs" if side == "inputs" else "outputs"), tensor
        if head in self._pipeline_names and side in ("", "inputs"):
            return REQUEST, tensor
        if head in self._steps or head in self._pipeline_names:
            sides = "inputs or outputs" if head in self._steps else "inputs"
            raise InvalidConfig(f"in {text}, expected {sides} after {head}", place)
        raise InvalidConfig(
            f"{text} names the unknown step {head}; the steps are {', '.join(self._steps[:30])}, "
            f"and the request is {own}.inputs",
            place,
        )


def _in_order(steps: Sequence[Step]) -> tuple[Step, ...]:
    named = {step.name: step for step in steps}
    sorter = TopologicalSorter({step.name: sorted(step.after) for step in steps})
    try:
        return tuple(named[name] for name in sorter.static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        problem = f"the steps form a cycle, {cycle}; cycles (allowCycles) are not supported"
        raise InvalidConfig(problem, "spec.steps") from None
