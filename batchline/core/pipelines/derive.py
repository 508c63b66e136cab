"""Derives a pipeline's own signature from the signatures of its steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import InvalidConfig
from batchline.core.pipelines.graph import REQUEST, Graph, Join, Source, Step
from batchline.core.pipelines.wiring import WiredJoin, Wiring, can_feed, wire
from batchline.core.versions import Version


class FedInput(NamedTuple):
    """A step's input that the request feeds."""

    step: Step
    spec: TensorSpec


def derive_signature(
    graph: Graph, versions: Mapping[str, Version], declared: Signature
) -> tuple[Signature, tuple[str, ...]]:
    """Return the pipeline's signature, and notes on it for the user.

    A declared input replaces the derived one of the same name.
    """
    given = {spec.name: spec for spec in declared.inputs}
    uses = request_uses(graph, versions)
    inputs = {name: given.get(name) or _merged(name, each) for name, each in uses.items()} | given
    notes = []
    for name in _named_in_request([j for s in graph.steps for j in (s.inputs, s.triggers)]):
        if name not in inputs:
            inputs[name] = TensorSpec(name, "BOOL", (), optional=True)
            notes.append(f"The input {name} only triggers, so it is a BOOL unless declared.")
    for name in _named_in_request([graph.output]):
        if name not in inputs:
            problem = f"no step takes the request's {name}; declare it in the config's signature"
            raise InvalidConfig(problem, "output")
    wiring = wire(graph, versions, list(inputs.values()))
    for name, spec in inputs.items():
        if name not in given and spec.default is None and not spec.ignored:
            inputs[name] = replace(
                spec, optional=_can_answer(wiring, versions, inputs.keys() - {name})
            )
    specs = tuple(inputs.values())
    signature = Signature(
        specs,
        declared.outputs or wire(graph, versions, specs).outputs,
        declared.parameters or _parameters(versions),
        declared.any_parameters or any(v.signature.any_parameters for v in versions.values()),
    )
    return signature, tuple(notes)


def fed_by_request(graph: Graph, versions: Mapping[str, Version]) -> list[str]:
    """Return the names of the steps that take an input from the request."""
    return [use.step.name for each in request_uses(graph, versions).values() for use in each]


def request_uses(graph: Graph, versions: Mapping[str, Version]) -> dict[str, list[FedInput]]:
    """Return, for each input of the request, the steps' inputs that it feeds."""
    uses: dict[str, list[FedInput]] = {}
    for step in graph.steps:
        takes = {spec.name: spec for spec in versions[step.name].signature.inputs}
        for selection in step.inputs.selections:
            if selection.source != REQUEST:
                continue
            names = {name: name for name in selection.tensors} | selection.renames
            if selection.whole:
                fed = {*names.values(), *_fed_by_steps(step.inputs, versions)}
                names = {name: name for name in takes if name not in fed} | names
            for old, new in names.items():
                if new in takes:
                    uses.setdefault(old, []).append(FedInput(step, takes[new]))
    return uses


def _fed_by_steps(join: Join, versions: Mapping[str, Version]) -> set[str]:
    """Return the input names that other steps supply, so that the request need not."""
    names = set()
    for selection in join.selections:
        step, side = selection.source
        if step and join.kind != "any":
            for spec in getattr(versions[step].signature, side):
                if selection.whole or spec.name in selection.tensors:
                    names.add(selection.renames.get(spec.name, spec.name))
    return names


def _named_in_request(joins: Sequence[Join]) -> list[str]:
    selections = [s for join in joins for s in join.selections if s.source == REQUEST]
    return [name for selection in selections for name in (*selection.tensors, *selection.renames)]


def _merged(name: str, uses: Sequence[FedInput]) -> TensorSpec:
    """Return one spec for an input that suits every step that takes it."""
    if all(use.spec.ignored for use in uses):
        return replace(uses[0].spec, name=name, tensor=None)
    uses = [use for use in uses if not use.spec.ignored]
    for index, use in enumerate(uses):
        for other in uses[:index]:
            if not can_feed(other.spec, use.spec):
                raise InvalidConfig(
                    f"step {other.step.name} takes it as {other.spec}, but step {use.step.name} "
                    f"as {use.spec}",
                    REQUEST.label(name),
                )
            if other.spec.columns and use.spec.columns not in ((), other.spec.columns):
                raise InvalidConfig(
                    f"steps {other.step.name} and {use.step.name} take different columns in it; "
                    "give each its own input with tensorMap",
                    REQUEST.label(name),
                )
    specs = [use.spec for use in uses]
    datatype = "STRING" if any(spec.datatype == "STRING" for spec in specs) else specs[0].datatype
    shape = tuple(map(max, zip(*(spec.shape for spec in specs), strict=True)))
    # The bounds of a step that an item may never reach are for that step to check.
    certain = [use.spec for use in uses if not (use.step.after or use.step.triggers.selections)]
    low = max((spec.min for spec in certain if spec.min is not None), default=None)
    high = min((spec.max for spec in certain if spec.max is not None), default=None)
    shared = specs[0].default if all(s.default == specs[0].default for s in specs) else None
    try:
        return TensorSpec(
            name,
            datatype,
            shape,
            low,
            high,
            shared,
            nullable=all(spec.nullable for spec in specs),
            columns=max(spec.columns for spec in specs),
            not_missing=tuple(dict.fromkeys(text for spec in specs for text in spec.not_missing)),
            booleans=all(spec.booleans for spec in specs),
            digits=all(spec.digits and spec.datatype == datatype for spec in specs),
            json=all(spec.json for spec in specs),
        )
    except ValueError as error:
        steps = " and ".join(use.step.name for use in uses)
        raise InvalidConfig(f"no value suits {steps}: {error}", REQUEST.label(name)) from None


def _can_answer(wiring: Wiring, versions: Mapping[str, Version], sent: set[str]) -> bool:
    """Return whether an item with these inputs can reach the output, if no step holds back."""
    held: dict[Source, set[str]] = {REQUEST: sent}

    def passed(join: WiredJoin) -> set[str]:
        arrived = [
            {new for old, new in names.items() if old in held.get(source, ())}
            for source, names in join.feeds
        ]
        return set().union(*arrived) if join.kind != "inner" or all(arrived) else set()

    for step, joins in wiring.joins.items():
        if not all(map(passed, joins)):
            continue
        signature, fed = versions[step].signature, passed(joins[0])
        if all(spec.name in fed for spec in signature.inputs if spec.required):
            defaults = {spec.name for spec in signature.inputs if spec.default is not None}
            held[Source(step, "inputs")] = fed | defaults
            held[Source(step, "outputs")] = {spec.name for spec in signature.outputs}
        elif len(joins) == 1:
            return False
    return bool(passed(wiring.output))


def _parameters(versions: Mapping[str, Version]) -> tuple[ParameterSpec, ...]:
    """Return the parameters of all steps. Each step applies its own defaults and bounds."""
    found: dict[str, tuple[str, ParameterSpec]] = {}
    for step, version in versions.items():
        for spec in version.signature.parameters:
            bare = ParameterSpec(spec.name, spec.type, description=spec.description)
            first_step, first = found.setdefault(spec.name, (step, bare))
            if first.type != spec.type:
                raise InvalidConfig(
                    f"step {first_step} takes it as {first.type}, but step {step} as {spec.type}",
                    f"the parameter {spec.name}",
                )
    return tuple(spec for _, spec in found.values())
