"""Carries out the steps of an inspection in order, inside the inspecting subprocess."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import signature as arguments_of
from pathlib import Path

from msgspec.structs import replace

from batchline.core.config.runtime_kinds import RUNTIME_KINDS
from batchline.core.config.version_config import RAW, STACK, Choice, VersionConfig
from batchline.core.samples.sample import TrainingSample
from batchline.core.versions import InspectionResult, Version
from batchline.translators import suggest_batchifier
from workers.execution.executor import BrokenProcess, Executor
from workers.generation.runtime import Rolling
from workers.lifecycle.activation import complete_translator
from workers.lifecycle.examples import INFERRED_INPUTS, example_items, run_example
from workers.lifecycle.inspection import declared, inferred, training
from workers.lifecycle.inspection.footprint import Footprint
from workers.lifecycle.inspection.ids import without_ids
from workers.lifecycle.inspection.independence import Trials, Tried
from workers.lifecycle.inspection.messages import InspectionOutcome, Report
from workers.lifecycle.inspection.reference import check_against
from workers.lifecycle.inspection.table_models import complete_table_model, onnx_batching
from workers.lifecycle.loading import load_translator, load_version, make_runtime, runtime_name
from workers.processes.messages import Calling
from workers.runtimes.base import BuiltIn, Description

_OWN_CODE = (
    "it runs its owner's code, which no test can show to keep items apart. "
    "If it does, set batching.across_keys to true"
)


def inspect(
    version: Version,
    path: Path,
    device: str,
    send: Callable[[Report], None],
    sample: TrainingSample | None = None,
) -> None:
    """Load the version and send its outcome. Raise BatchlineError if it cannot be served."""
    # The framework is imported first, so that it counts as overhead.
    make_runtime(version, path)
    footprint = Footprint(path)
    failures = []
    for reading in training.readings(sample) if sample else [None]:
        try:
            return _inspect(version, path, device, send, footprint, reading)
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _inspect(
    version: Version,
    path: Path,
    device: str,
    send: Callable[[Report], None],
    footprint: Footprint,
    sample: TrainingSample | None,
) -> None:
    given = version.config.signature
    config, runtime, description = _load(version, path, device, sample)
    if generating := runtime.generating:
        config = generating.complete(config)
    version = replace(version, config=config)
    own_examples = bool(config.examples)
    axis_known = version.config.batchifier or description.batchifier or description.names_batch_axis
    config, notes = _complete(version.config, runtime, description, sample)
    translator, caller = load_translator(replace(version, config=config), path)
    inspection = InspectionResult(caller, declared.why_alone(config, description), notes=notes)
    if description.own_code:
        inspection = replace(inspection, keys_apart=_OWN_CODE)
    version = replace(version, config=config, inspection=inspection)
    executor = Executor(version, runtime, translator, device)
    config = complete_translator(executor, device)
    executor.version = version = replace(version, config=config)
    tried = [run_example(executor, e, f"examples[{i}]") for i, e in enumerate(config.examples)]
    rows: list[Tried] = []
    if sample and not generating:
        sample, rows, notes = training.prove_rows(executor, sample, device)
        inspection = replace(inspection, notes=inspection.notes + notes)
        executor.version = version = replace(version, inspection=inspection)
    # Real rows test a model better than made-up ones, but the owner's own examples come first.
    tried = [*tried, *rows] if own_examples else [*rows, *tried]
    with footprint.leaving_out():
        # Rows that came with the library's answers have just been compared.
        proven = sample and not own_examples and any(row.answer for row in sample.rows)
        if not proven and (reference := runtime.reference(version, path)):
            check_against(reference, executor, tried, device)
        if sample:
            executor.version = without_ids(version, given, sample, rows, path, device)
        items = [item for item, _ in tried]
        executor.version = version = complete_table_model(executor, items)
    config = version.config

    def report(found: InspectionResult, final: bool, rows_interact: bool) -> None:
        rolling = isinstance(generating, Rolling)
        added, overhead = footprint.measure(), footprint.overhead_bytes
        found = replace(found, memory_bytes=added, overhead_bytes=overhead, rolling=rolling)
        if isinstance(generating, Rolling):
            # No sequence sees another key's tokens, whatever is found about its outputs.
            found = replace(found, keys_apart="", cache_bytes=generating.generator.cache_bytes)
        unproven = rows_interact or found.untested_with is not None
        left_open = unproven and not axis_known and _takes_tensors(config)
        completed = replace(config, batchifier=None) if left_open else config
        if final and not found.runs_alone:
            # Only now is it known that a dummy input neither ends the process nor hangs it.
            completed = replace(completed, batching=onnx_batching(executor, items, device))
        send(InspectionOutcome(completed, found, final, sample))

    _test_batching(executor, tried, device, send, report, private=bool(rows))


def _load(
    version: Version, path: Path, device: str, sample: TrainingSample | None
) -> tuple[VersionConfig, BuiltIn, Description]:
    """Load and describe the model. Return also its config, with the inputs that a sample gives."""

    def load(config: VersionConfig) -> tuple[BuiltIn, Description]:
        runtime = make_runtime(replace(version, config=config), path)
        runtime.load(path, device)
        generating = runtime.generating
        return runtime, Description(notes=generating.notes) if generating else runtime.describe()

    config = version.config
    if sample is None or (config.translator or RAW).name != RAW.name:
        return config, *load(config)
    name = runtime_name(make_runtime(version, path))
    if config.signature.inputs:
        config = training.with_trained_dtypes(config, sample)
    elif name == "mlflow":
        config = training.with_inputs(config, Description(), sample)
    elif RUNTIME_KINDS[name].module.startswith("tabular."):
        # What such a model says of its columns depends on what is declared.
        try:
            description = load(training.all_columns(config, sample))[1]
        except Exception as error:
            # A CSV's guesses, or a column too many, may be all that is wrong.
            try:
                description = load(config)[1]
            except Exception:
                raise error from error.__cause__
        config = training.with_inputs(config, description, sample)
    else:
        # These load alike whatever is declared, and may be too large to load twice.
        runtime, description = load(config)
        translator = _translator(config.translator, description.translator)
        if translator.name == RAW.name and not runtime.generating:
            runtime.config = config = training.with_inputs(config, description, sample)
        return config, runtime, description
    return config, *load(training.with_rows(config, sample))


def retest(version: Version, path: Path, device: str, send: Callable[[Report], None]) -> None:
    """Load a ready version whose batching is untested, and send what its examples now show."""
    config = version.config
    inspection = replace(version.inspection, runs_alone="", untested_with=None)
    executor = load_version(replace(version, inspection=inspection), path, device)
    tried = [run_example(executor, e, f"examples[{i}]") for i, e in enumerate(config.examples)]
    _test_batching(
        executor,
        tried,
        device,
        send,
        lambda found, final, _: send(InspectionOutcome(config, found, final)),
    )


def _test_batching(
    executor: Executor,
    examples: Sequence[Tried],
    device: str,
    send: Callable[[Report], None],
    report: Callable[[InspectionResult, bool, bool], None],
    private: bool = False,
) -> None:
    """Run the trials. `report` gets each result, whether it is final, and `rows_interact`."""
    trials = Trials(
        executor,
        device,
        if_lost=lambda found: report(found, False, False),
        before_call=lambda seconds: send(Calling(seconds)),
        private=private,
    )
    # The last report holds: a dummy input must not fail the version.
    with suppress(SystemExit, BrokenProcess):
        found = trials.run(examples)
        report(found, True, trials.rows_interact)


def _takes_tensors(config: VersionConfig) -> bool:
    """Return whether callers send the tensors of a graph, whose first axis could count anything."""
    return (
        config.runtime in ("onnx", "pytorch", "tensorflow", "remote")
        and config.translator == RAW
        and config.batchifier == STACK
    )


def _complete(
    config: VersionConfig, runtime: BuiltIn, description: Description, sample: TrainingSample | None
) -> tuple[VersionConfig, tuple[str, ...]]:
    """Fill in all that the config leaves open. Return it with notes on what was inferred."""
    config = replace(
        config, signature=declared.name_positions(config.signature, description.inputs)
    )
    left_open = not (config.batchifier or description.batchifier)
    translator = _translator(config.translator, description.translator)
    suits = translator.name == (description.translator or RAW).name
    # Suggested examples know nothing of declared names and bounds.
    if translator.name == RAW.name and config.signature.inputs:
        suits &= not example_items(config.signature, description.examples).errors
    config = replace(
        config,
        runtime=runtime_name(runtime),
        translator=translator,
        batchifier=declared.choose_batchifier(config, description),
        examples=config.examples or (description.examples if suits else ()),
    )
    if (limit := description.max_items) and limit < config.batching.max_items:
        config = replace(config, batching=replace(config.batching, max_items=limit))
    signature = config.signature
    if "parameters" in arguments_of(runtime.predict).parameters and not signature.parameters:
        signature = replace(signature, any_parameters=True)
    inputs = declared.merge_inputs(config, description.inputs)
    outputs = declared.merge_outputs(config, description.outputs)
    notes = description.notes
    if not inputs:
        config = replace(config, signature=signature)
        inputs = inferred.inputs_from_examples(config, description.inputs, runtime)
        notes += (INFERRED_INPUTS,)
    config = replace(config, signature=replace(signature, inputs=inputs))
    if not outputs:
        with_rows = training.with_rows(config, sample)
        outputs = inferred.outputs_from_trials(with_rows, description.outputs, runtime)
        notes += ("The outputs were inferred from a trial; declare them if their shapes vary.",)
    config = replace(config, signature=replace(config.signature, outputs=outputs))
    if left_open and declared.is_batched(config):
        suggested = suggest_batchifier(translator, config.signature)
        config = replace(config, batchifier=suggested or config.batchifier)
    return config, notes


def _translator(given: Choice | None, suggested: Choice | None) -> Choice:
    if given and suggested and given.name == suggested.name:
        return Choice(given.name, suggested.options | given.options)
    return given or suggested or RAW
