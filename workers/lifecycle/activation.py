"""Decides whether a classifier gives logits or probabilities, from its graph or from trials."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from msgspec.structs import replace

from batchline.core.config.version_config import RAW, Choice, VersionConfig
from batchline.core.data.batchifiers import item_signature
from batchline.core.data.dummy_inputs import LONG, dummy_item
from batchline.core.data.items import Block
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.interfaces.translator import Item, Translator
from batchline.core.versions import InspectionResult
from batchline.translators.built_in import BuiltInTranslator
from batchline.translators.scores import Classes
from workers.execution.executor import Executor
from workers.lifecycle.examples import example_items
from workers.runtimes.base import BuiltIn

# These run their owner's code, or another server's, which a dummy input may end or hang.
_OPAQUE = ("python", "mlflow", "remote")


def complete_translator(executor: Executor, device: str) -> VersionConfig:
    """Return a new version's config with its `activation`, which the translator uses from now on.

    Raise InvalidConfig if that cannot be decided, so that the config must declare it.
    """
    config, translator = executor.version.config, executor.translator
    if isinstance(translator, BuiltInTranslator):
        translator.check_declared()
    if not (classes := _undecided(executor)):
        return config
    activation = None
    if config.runtime in _OPAQUE and config.examples:
        activation = _decide(executor, classes, device, use_dummies=False)
    if not (activation := activation or _decide(executor, classes, device, use_dummies=True)):
        raise InvalidConfig(
            "neither the model's graph nor a trial shows whether it gives probabilities or logits; "
            "add `activation: none` for probabilities, `activation: softmax` for logits, or "
            "`activation: sigmoid` for one logit or for several labels at once",
            "translator.options.activation",
        )
    classes.activation = activation
    choice = config.translator or RAW
    return replace(
        config, translator=Choice(choice.name, choice.options | {"activation": activation})
    )


def correct_translator(executor: Executor, device: str) -> None:
    """Decide the activation of a version that was stored without one, where it can be decided."""
    translator = executor.translator
    if isinstance(translator, BuiltInTranslator) and translator.classes:
        translator.classes.in_graph = _in_graph(executor, translator.classes)
    if classes := _undecided(executor):
        version = executor.version
        use_dummies = version.inspection.takes_dummy_inputs or version.config.runtime not in _OPAQUE
        classes.activation = _decide(executor, classes, device, use_dummies) or classes.activation


def _undecided(executor: Executor) -> Classes | None:
    translator = executor.translator
    declared = (executor.version.config.translator or RAW).options.get("activation")
    return (
        translator.classes if isinstance(translator, BuiltInTranslator) and not declared else None
    )


def _in_graph(executor: Executor, classes: Classes) -> bool:
    name, runtime = classes.output.name, executor.runtime
    in_model = {spec.name: spec.model_name for spec in executor.version.config.signature.outputs}
    return isinstance(runtime, BuiltIn) and runtime.gives_probabilities(in_model[name])


def _decide(executor: Executor, classes: Classes, device: str, use_dummies: bool) -> str | None:
    if _in_graph(executor, classes):
        return "none"
    name = classes.output.name
    trials = _trials(executor, device, use_dummies)
    return classes.activation_shown_by([row[name] for row in trials if name in row])


def _trials(executor: Executor, device: str, use_dummies: bool) -> list[Tensors]:
    """Return the model's own outputs for some examples and dummy inputs, each run alone."""
    version, model = executor.version, item_signature(executor.version.config)

    def run(
        signature: Signature, translator: Translator | None, items: list[Block]
    ) -> list[Tensors]:
        items += filter(None, [dummy_item(signature, v, LONG) for v in (0, 1) if use_dummies])
        bare = replace(version, inspection=InspectionResult(signature))
        runner = Executor(bare, executor.runtime, translator, device)
        rows = [runner.run([item]).rows()[0] for item in items]
        return [row for row in rows if isinstance(row, dict)]

    inward = replace(version.signature, outputs=model.outputs)
    examples = [example_items(inward, [e]).blocks for e in version.config.examples[:4]]
    rows = run(inward, _Preprocessing(executor.translator), [*chain(*examples)])
    # No image can be made up, but the tensors that it would become can.
    return rows if len(rows) > 1 else rows + run(model, None, [])


class _Preprocessing(Translator):
    """A translator that only preprocesses, so that the model's outputs come back as they are."""

    def __init__(self, whole: Any) -> None:
        self._whole: Translator = whole

    def preprocess(self, item: Item) -> Mapping[str, Any]:
        return self._whole.preprocess(item)
