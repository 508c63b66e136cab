"""Defines a pipeline as its manifest states it, before any step is looked up. This is stored."""

from typing import Literal, NamedTuple

import msgspec

JoinKind = Literal["inner", "outer", "any"]
# The format of a graph that has pins. Any other has the format 1.
PINNED_FORMAT = 2


class Source(NamedTuple):
    """A place that tensors come from: a step's inputs or outputs, or the request."""

    step: str
    side: Literal["inputs", "outputs"]

    def __str__(self) -> str:
        return f"{self.step}.{self.side}" if self.step else "the request"

    def label(self, tensor: str) -> str:
        return f"{self}.{tensor}" if self.step else f"the request's {tensor}"


REQUEST = Source("", "inputs")


class Selection(msgspec.Struct, frozen=True, omit_defaults=True):
    """Says what a join takes from one source: the `tensors` named and, if `whole`, all others."""

    source: Source
    whole: bool = False
    tensors: tuple[str, ...] = ()
    renames: dict[str, str] = {}


class Join(msgspec.Struct, frozen=True, omit_defaults=True):
    """Says which sources a step or the output waits for, and for how long.

    The window opens when an item's first source arrives. A window of 0 never closes.
    """

    selections: tuple[Selection, ...] = ()
    kind: JoinKind = "inner"
    window_ms: int = 0


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """One step of a pipeline: a reference to a model, with its inputs and triggers."""

    name: str
    ref: str
    inputs: Join
    triggers: Join = Join()

    @property
    def after(self) -> set[str]:
        """Return the names of the steps that this one waits for."""
        selections = self.inputs.selections + self.triggers.selections
        return {selection.source.step for selection in selections} - {REQUEST.step}


class Graph(msgspec.Struct, frozen=True):
    """A pipeline's steps and output. Each step comes after those that it waits for.

    Once it is pinned, `pins` has each step's `model@number` by its path, with the steps of inner
    pipelines.
    """

    steps: tuple[Step, ...]
    output: Join
    format: int = 1
    pins: dict[str, str] = {}

    def ref_of(self, step: Step) -> str:
        """Return what a step calls: its pin, or else what the manifest names."""
        return self.pins.get(step.name, step.ref)

    @property
    def refs(self) -> list[str]:
        """Return all that it calls, without repeats."""
        return list(dict.fromkeys(self.pins.values() or [step.ref for step in self.steps]))
