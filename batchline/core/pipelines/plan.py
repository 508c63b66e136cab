"""Fixes each step of a pipeline to a version, which gives the plan that a request runs on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from batchline.core.config.version_config import STACK, Choice, VersionConfig
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import Conflict, InvalidConfig, NotFound, RetryLater
from batchline.core.names import Ref, parse_ref
from batchline.core.pipelines.derive import derive_signature, fed_by_request
from batchline.core.pipelines.graph import REQUEST, Graph, Source
from batchline.core.pipelines.manifest import MAX_STEPS
from batchline.core.pipelines.wiring import JoinSource, WiredJoin, Wiring, wire
from batchline.core.versions import InspectionResult, Version

MAX_DEPTH = 8
# The name under which the output has its join. No step can have it.
OUTPUT = ""

# From a step's path, such as `outer/inner`, and the reference in its manifest.
Find = Callable[[str, Ref], Version]


@dataclass(frozen=True, eq=False)
class Plan:
    """A pipeline with each step fixed to a version, and each join wired to its tensors."""

    version: Version
    versions: dict[str, Version]
    # The plans of the steps that are pipelines.
    inner: dict[str, "Plan"]
    # For each step in order, and last for OUTPUT.
    joins: dict[str, tuple[WiredJoin, ...]]

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Version]]:
        """Yield every step's path and version, including those of inner pipelines."""
        for name, version in self.versions.items():
            yield prefix + name, version
            if name in self.inner:
                yield from self.inner[name].walk(f"{prefix}{name}/")

    @cached_property
    def steps(self) -> dict[str, str]:
        """Return each step's `model@number` by its path, which is enough to rebuild this plan."""
        return {path: str(version) for path, version in self.walk()}

    @cached_property
    def readers(self) -> dict[Source, list[tuple[str, int, JoinSource]]]:
        """Return, for each source, the steps that wait for it, at which join, and for what."""
        readers: dict[Source, list[tuple[str, int, JoinSource]]] = {}
        for name, joins in self.joins.items():
            for number, join in enumerate(joins):
                for feed in join.feeds:
                    readers.setdefault(feed.source, []).append((name, number, feed))
        return readers

    @cached_property
    def flags(self) -> tuple[TensorSpec, ...]:
        """Return the request's booleans that trigger a step, and whose values no step reads."""
        taken: set[str] = set()
        triggers: set[str] = set()
        for name, number, feed in self.readers.get(REQUEST, ()):
            if name != OUTPUT:
                (triggers if number else taken).update(feed.names)
        inputs = self.version.signature.inputs
        return tuple(s for s in inputs if s.datatype == "BOOL" and s.name in triggers - taken)

    @cached_property
    def null_inputs(self) -> dict[str, Signature]:
        """Return, for each step, the inputs that the request must send but may send as null."""
        sent = {s.name for s in self.version.signature.inputs if s.nullable and not s.optional}
        signatures = {}
        for step, version in self.versions.items():
            feeds = [feed for feed in self.joins[step][0].feeds if feed.source == REQUEST]
            names = {new for feed in feeds for old, new in feed.names.items() if old in sent}
            signatures[step] = Signature(
                tuple(s for s in version.signature.inputs if s.name in names)
            )
        return signatures

    @cached_property
    def after_answer(self) -> frozenset[str]:
        """Return the steps that an item still runs once it has been answered.

        Those are the steps that do not lead to the output, and the steps that feed them.
        """
        off_path = self.versions.keys() - self._leading_to({OUTPUT})
        lingering = {name for name, plan in self.inner.items() if plan.after_answer}
        return frozenset(self._leading_to(off_path | lingering))

    def _leading_to(self, names: set[str]) -> set[str]:
        for name, joins in reversed(self.joins.items()):
            if name in names:
                names |= {f.source.step for join in joins for f in join.feeds if f.source.step}
        return names


def complete(version: Version, graph: Graph, notes: Sequence[str], find: Find) -> Version:
    """Return a new pipeline with its signature derived. Raise InvalidConfig for a bad graph."""
    config = version.config
    _refuse_model_settings(config)
    versions = _look_up(graph, find, "")
    signature, more_notes = derive_signature(graph, versions, config.signature)
    fed = fed_by_request(graph, versions)
    batchifier, doubt = config.batchifier, ""
    if not batchifier and (doubted := [step for step in fed if versions[step].axis_in_doubt]):
        doubt = f"the rows of step {doubted[0]} affect each other"
    elif not batchifier:
        batchifier = Choice("none") if all(versions[s].whole_tensors for s in fed) else STACK
    version = replace(
        version,
        config=replace(config, signature=signature, batchifier=batchifier),
        inspection=InspectionResult(signature, doubt, notes=(*notes, *more_notes), graph=graph),
    )
    for spec in make_plan(version, find).flags:
        if spec.default is not None:
            problem = f"{spec.name} only triggers, so any default would fire it; make it optional"
            raise InvalidConfig(problem, "signature.inputs")
    return version


def make_plan(version: Version, find: Find) -> Plan:
    """Look up a pipeline's steps with `find`, and return its plan.

    Raise InvalidConfig if those versions do not fit each other or the pipeline's signature.
    """
    found = 0

    def counted(path: str, ref: Ref) -> Version:
        nonlocal found
        found += 1
        if found > MAX_STEPS:
            raise InvalidConfig(f"more than {MAX_STEPS} steps, with those of inner pipelines")
        return find(path, ref)

    return _plan(version, counted, "", ())


def _plan(version: Version, find: Find, prefix: str, above: tuple[str, ...]) -> Plan:
    graph = version.inspection.graph
    assert graph
    chain = (*above, str(version))
    if str(version) in above:
        raise InvalidConfig(f"the pipelines form a cycle, {' -> '.join(chain)}")
    if len(chain) > MAX_DEPTH:
        raise InvalidConfig(f"pipelines are nested over {MAX_DEPTH} deep: {' -> '.join(chain)}")
    if graph.pins:
        find = _pinned(find, graph.pins, prefix)
    versions = _look_up(graph, find, prefix)
    if version.inspection.ignores_gains:
        versions = {name: _without_gains(step) for name, step in versions.items()}
    inner = {
        name: _plan(step, find, f"{prefix}{name}/", chain)
        for name, step in versions.items()
        if step.inspection.graph
    }
    wiring = wire(graph, versions, version.signature.inputs)
    _check_outputs(wiring, version.signature.outputs)
    return Plan(version, versions, inner, wiring.joins | {OUTPUT: (wiring.output,)})


def _pinned(find: Find, pins: Mapping[str, str], prefix: str) -> Find:
    """Return a `find` that looks up the pins.

    Those of a pipeline further out, or of a job, take precedence. They may lead to another inner
    pipeline, whose steps have no pin here.
    """

    def pinned(path: str, ref: Ref) -> Version:
        pin = pins.get(path.removeprefix(prefix))
        return find(path, parse_ref(pin) if pin else ref)

    return pinned


def _look_up(graph: Graph, find: Find, prefix: str) -> dict[str, Version]:
    versions = {}
    for step in graph.steps:
        try:
            versions[step.name] = find(prefix + step.name, parse_ref(step.ref))
        except (NotFound, Conflict, RetryLater) as error:
            raise InvalidConfig(str(error), f"step {prefix}{step.name}") from error
    return versions


def _without_gains(version: Version) -> Version:
    """Return a version with the signature that it was registered with."""
    signature, gained = version.signature, version.inspection.gained
    kept = {
        kind: tuple(spec for spec in getattr(signature, kind) if spec.name not in gained)
        for kind in ("inputs", "outputs", "parameters")
    }
    inspection = replace(version.inspection, caller_signature=replace(signature, **kept))
    return replace(version, inspection=inspection) if gained else version


def _check_outputs(wiring: Wiring, promised: Sequence[TensorSpec]) -> None:
    given: Mapping[str, TensorSpec] = {spec.name: spec for spec in wiring.outputs}
    for spec in promised:
        labels = " or ".join(
            source.label(old)
            for source, names in wiring.output.feeds
            for old, new in names.items()
            if new == spec.name
        )
        actual = given.get(spec.name)
        if actual is None:
            sources = " and ".join(str(feed.source) for feed in wiring.output.feeds)
            problem = f"it is not among the tensors from {sources}"
        elif actual.datatype != spec.datatype or not spec.accepts_shape(actual.shape):
            problem = f"{labels} is {actual}"
        elif actual.optional and not spec.optional:
            problem = f"{labels} can be absent"
        elif spec.classes and actual.classes and spec.classes != actual.classes:
            problem = f"{labels} has other classes: {', '.join(map(str, actual.classes[:20]))}"
        else:
            continue
        raise InvalidConfig(f"the pipeline promises {spec.name}, {spec}, but {problem}", "output")


def _refuse_model_settings(config: VersionConfig) -> None:
    if config.translator and config.translator.name != "raw":
        raise InvalidConfig("a pipeline has none; set it on a step's version", "translator")
    if config.batchifier and config.batchifier.name not in ("stack", "none"):
        raise InvalidConfig("a pipeline's is stack or none; its steps do the padding", "batchifier")
