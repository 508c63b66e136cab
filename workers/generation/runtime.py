"""Presents a generating model as a runtime, with a config and a `predict` for its examples."""

from collections.abc import Sequence
from typing import Any, NoReturn

from msgspec.structs import replace

from batchline.core.config.version_config import RAW, STACK, Example, VersionConfig
from batchline.core.data.parameters import Parameters, ParameterSpec
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.interfaces.runtime import Runtime
from workers.generation.generator import Generation, Generator, read_item
from workers.generation.scheduler import Scheduler

_TIMEOUT_MS = 600_000
_PROMPTS = ("The sea", "It was a day")


class Generating(Runtime):
    """A runtime that generates text. A built-in runtime passes one to `generate_with`."""

    signature: Signature
    notes: tuple[str, ...] = ()

    def generate(self, generations: Sequence[Generation]) -> None:
        """Take each generation to its end."""
        raise NotImplementedError

    def predict(self, inputs: Tensors, parameters: Parameters) -> dict[str, Any]:  # type: ignore[override]
        count = len(next(iter(inputs.values()), [None]))
        rows = [{name: column[at, ...] for name, column in inputs.items()} for at in range(count)]
        generations = [read_item(row, parameters) for row in rows]
        self.generate(generations)
        for generation in generations:
            if generation.error:
                raise generation.error
        outputs = [generation.outputs() for generation in generations]
        # An optional output can be in some rows and not in others.
        names = {name: None for row in outputs for name in row}
        return {name: [row.get(name) for row in outputs] for name in names}

    def complete(self, config: VersionConfig) -> VersionConfig:
        """Return the config with the signature of generation, and defaults that suit it."""
        ours, given = self.signature, config.signature
        for field, value, allowed in (
            ("signature.inputs", given.inputs, ours.inputs[: len(given.inputs)]),
            ("signature.outputs", given.outputs, ours.outputs[: len(given.outputs)]),
            ("signature.any_parameters", given.any_parameters, False),
            ("translator", config.translator, RAW),
            ("batchifier", config.batchifier, STACK),
        ):
            if value and value != allowed:
                raise InvalidConfig("a model that generates text sets this itself", field)
        parameters = {spec.name: spec for spec in ours.parameters}
        for spec in given.parameters:
            parameters[spec.name] = _narrowed(parameters.get(spec.name), spec)
        batching = config.batching
        if batching.timeout_ms is None:
            batching = replace(batching, timeout_ms=_TIMEOUT_MS)
        # An example must give the same text each time, even where the model samples by default.
        greedy = {"temperature": 0} if parameters["temperature"].default else {}
        examples = tuple(
            e if "seed" in e.parameters else replace(e, parameters=greedy | e.parameters)
            for e in config.examples
        )
        return replace(
            config,
            signature=replace(ours, parameters=tuple(parameters.values())),
            batching=batching,
            examples=examples or self.examples(),
        )

    def examples(self) -> tuple[Example, ...]:
        short = {"max_new_tokens": 4, "temperature": 0}
        return tuple(Example({"prompt": text}, parameters=short) for text in _PROMPTS)


class Rolling(Generating):
    """A generating runtime with continuous batching. The worker calls `generator` once a tick."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.signature = generator.signature

    def generate(self, generations: Sequence[Generation]) -> None:
        scheduler = Scheduler(self.generator, len(generations), _raise)
        try:
            for generation in generations:
                scheduler.add(generation)
            while scheduler:
                scheduler.tick()
        finally:
            scheduler.clear()


def _narrowed(ours: ParameterSpec | None, given: ParameterSpec) -> ParameterSpec:
    """Apply a config's default and tighter bounds to a parameter. Refuse any other change."""
    place = f"signature.parameters.{given.name}"
    if ours is None or ours.type != given.type:
        raise InvalidConfig(f"this model has no such {given.type} parameter", place)
    changes = {key: getattr(given, key) for key in ("default", "min", "max")}
    changes = {key: value for key, value in changes.items() if value is not None}
    try:
        for value in changes.values():
            ours.check(value)
        if given.default is None and given.max is not None and ours.default is not None:
            changes["default"] = min(ours.default, given.max)
        return replace(ours, **changes)
    except ValueError as error:
        raise InvalidConfig(str(error), place) from None


def _raise(error: Exception) -> NoReturn:
    raise error
