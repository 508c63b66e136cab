"""Checks a graph against its steps' signatures, and works out which tensor goes where."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from batchline.core.data.signature import TensorSpec
from batchline.core.errors import InvalidConfig
from batchline.core.pipelines.graph import REQUEST, Graph, Join, JoinKind, Selection, Source, Step
from batchline.core.versions import Version

# The tensors that each source can hold, by name.
Offers = dict[Source, dict[str, TensorSpec]]


class JoinSource(NamedTuple):
    """The tensors that a join takes from one source. `names` maps their names to the new ones."""

    source: Source
    names: dict[str, str]


class WiredJoin(NamedTuple):
    """A join whose tensors are all known."""

    feeds: tuple[JoinSource, ...]
    kind: JoinKind
    window_ms: int


class Wiring(NamedTuple):
    """Holds the wired joins of a pipeline's steps and output, and the outputs that they give."""

    # For each step: the join of its inputs, then that of its triggers if it has any.
    joins: dict[str, tuple[WiredJoin, ...]]
    output: WiredJoin
    outputs: tuple[TensorSpec, ...]


def wire(graph: Graph, versions: Mapping[str, Version], inputs: Sequence[TensorSpec]) -> Wiring:
    """Work out the tensors of every join. Raise InvalidConfig, naming both ends, for a mismatch."""
    offers: Offers = {REQUEST: _by_name(inputs)}
    joins: dict[str, tuple[WiredJoin, ...]] = {}
    for step in graph.steps:
        version = versions[step.name]
        place = f"step {step.name} ({version})"
        fed = _wire_inputs(step, _by_name(version.signature.inputs), offers, place)
        triggers = _wire_join(step.triggers, offers, place)
        joins[step.name] = (fed, triggers) if triggers.feeds else (fed,)
        names = {name for feed in fed.feeds for name in feed.names.values()}
        offers[Source(step.name, "inputs")] = _by_name(
            spec
            for spec in version.signature.inputs
            if spec.name in names or spec.default is not None
        )
        offers[Source(step.name, "outputs")] = _by_name(version.signature.outputs)
    output = _wire_join(graph.output, offers, "output")
    _refuse_clashes(output, "output")
    return Wiring(joins, output, _outputs(output, offers))


def can_feed(given: TensorSpec, taken: TensorSpec) -> bool:
    """Return whether one tensor can be passed as another, with no cast or reshape.

    Text and bytes count as one datatype, as in Seldon. Where only one end has an axis of any
    length, each item is checked as it passes.
    """
    return (
        (
            given.datatype == taken.datatype
            or {given.datatype, taken.datatype} == {"STRING", "BYTES"}
        )
        and len(given.shape) == len(taken.shape)
        and all(a == b or -1 in (a, b) for a, b in zip(given.shape, taken.shape, strict=True))
    )


def _wire_join(join: Join, offers: Offers, place: str) -> WiredJoin:
    feeds = tuple(
        _feed(selection, offers[selection.source], place) for selection in join.selections
    )
    return WiredJoin(feeds, join.kind, join.window_ms)


def _feed(selection: Selection, offered: Mapping[str, TensorSpec], place: str) -> JoinSource:
    source = selection.source
    for name in (*selection.tensors, *selection.renames):
        if name not in offered:
            problem = f"{source.label(name)} does not exist; {source} has {_listed(offered)}"
            raise InvalidConfig(problem, place)
    chosen = [name for name in offered if selection.whole or name in selection.tensors]
    if source == REQUEST:
        # The request has every step's inputs, and this name is then some other step's.
        taken = {*selection.renames.values()} - {*selection.renames, *selection.tensors}
        chosen = [name for name in chosen if name not in taken]
    return JoinSource(source, {name: selection.renames.get(name, name) for name in chosen})


def _wire_inputs(
    step: Step, takes: Mapping[str, TensorSpec], offers: Offers, place: str
) -> WiredJoin:
    join = _wire_join(step.inputs, offers, place)
    feeds = []
    for selection, (source, names) in zip(step.inputs.selections, join.feeds, strict=True):
        for old, new in names.items():
            given = offers[source][old]
            if new in takes and not (takes[new].ignored or can_feed(given, takes[new])):
                raise InvalidConfig(
                    f"its input {new} is {takes[new]}, but {source.label(old)} is {given}", place
                )
            if new not in takes and (old in selection.tensors or old in selection.renames):
                raise InvalidConfig(
                    f"{source.label(old)} comes as {new}, but its inputs are {_listed(takes)}; "
                    "rename it in tensorMap",
                    place,
                )
        # Of a whole source, a step gets the tensors that it has inputs for.
        feeds.append(JoinSource(source, {old: new for old, new in names.items() if new in takes}))
        if not feeds[-1].names:
            raise InvalidConfig(
                f"its inputs are {_listed(takes)}, but {source} has {_listed(names)}; rename one "
                "in tensorMap, or list the source under triggers",
                place,
            )
    join = join._replace(feeds=tuple(feeds))
    _refuse_clashes(join, place)
    for together in _alternatives(join):
        fed = {name for feed in together for name in feed.names.values()}
        for spec in takes.values():
            if spec.required and spec.name not in fed:
                sources = " and ".join(str(feed.source) for feed in together)
                alone = "; an any join passes on one source alone" if join.kind == "any" else ""
                raise InvalidConfig(
                    f"its input {spec.name}, {spec}, does not come from {sources}{alone}",
                    place,
                )
    return join


def _alternatives(join: WiredJoin) -> list[Sequence[JoinSource]]:
    """Return the groups of sources that can pass a join together."""
    return [[feed] for feed in join.feeds] if join.kind == "any" else [join.feeds]


def _refuse_clashes(join: WiredJoin, place: str) -> None:
    for together in _alternatives(join):
        seen: dict[str, str] = {}
        for source, names in together:
            for old, new in names.items():
                if new in seen:
                    raise InvalidConfig(
                        f"{seen[new]} and {source.label(old)} clash, as both come as {new}; "
                        "rename one in tensorMap, or select single tensors",
                        place,
                    )
                seen[new] = source.label(old)


def _outputs(join: WiredJoin, offers: Offers) -> tuple[TensorSpec, ...]:
    """Return the specs of the pipeline's outputs. One is optional unless every answer has it."""
    found: dict[str, list[tuple[str, TensorSpec]]] = {}
    for source, names in join.feeds:
        for old, new in names.items():
            spec = offers[source][old]
            # A source has not arrived unless it has one of its chosen tensors.
            optional = spec.optional and spec.default is None and len(names) > 1
            bare = TensorSpec(
                new, spec.datatype, spec.shape, optional=optional, classes=spec.classes
            )
            found.setdefault(new, []).append((source.label(old), bare))
    outputs = []
    for name, ((label, spec), *others) in found.items():
        for other_label, other in others:
            if (other.datatype, len(other.shape)) != (spec.datatype, len(spec.shape)):
                raise InvalidConfig(
                    f"{name} is {spec} from {label}, but {other} from {other_label}", "output"
                )
            shape = tuple(a if a == b else -1 for a, b in zip(spec.shape, other.shape, strict=True))
            classes = spec.classes if spec.classes == other.classes else ()
            optional = spec.optional or other.optional
            spec = replace(spec, shape=shape, optional=optional, classes=classes)
        from_all = join.kind == "inner" or 1 + len(others) == len(join.feeds)
        outputs.append(replace(spec, optional=spec.optional or not from_all))
    return tuple(outputs)


def _by_name(specs: Iterable[TensorSpec]) -> dict[str, TensorSpec]:
    return {spec.name: spec for spec in specs}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(list(names)[:30]) or "none"
