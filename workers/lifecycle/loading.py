"""Loads a version from its folder, and warms it up."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from traceback import extract_tb

from msgspec.structs import replace

from batchline.core.config.options import parse_options
from batchline.core.config.runtime_kinds import RUNTIME_KINDS, choose_model
from batchline.core.config.version_config import RAW
from batchline.core.data.batchifiers import item_signature
from batchline.core.data.dummy_inputs import dummy_item
from batchline.core.data.signature import Signature
from batchline.core.errors import BatchlineError, Forbidden, InvalidConfig
from batchline.core.interfaces.translator import Translator
from batchline.core.interfaces.user_code import begin_load
from batchline.core.versions import Version
from batchline.translators import make_translator, translator_is_code
from workers.execution.executor import BrokenProcess, Executor
from workers.generation.generator import Generator
from workers.generation.runtime import Rolling
from workers.lifecycle.activation import correct_translator
from workers.lifecycle.examples import (
    INFERRED_INPUTS,
    difference,
    example_items,
    rounded_inputs,
)
from workers.runtimes.base import BuiltIn


def load_version(version: Version, path: Path, device: str) -> Executor:
    """Load a ready version, and warm it up on its examples or on dummy inputs.

    Raise BatchlineError if it cannot be loaded. The warm-up's results are not checked.
    """
    config = version.config
    with explained(path):
        runtime = make_runtime(version, path)
        runtime.load(path, device)
        translator, _ = load_translator(version, path)
    executor = Executor(version, runtime, translator, device)
    correct_translator(executor, device)
    if INFERRED_INPUTS in version.inspection.notes:
        _check_precision(executor, device)
    if config.examples:
        executor.run(example_items(version.signature, config.examples[:4]).blocks)
    elif version.inspection.takes_dummy_inputs and (item := dummy_item(version.signature)):
        executor.run([item])
    return executor


def generator_of(executor: Executor) -> Generator | None:
    """Return the generator of a version whose items run in a rolling batch, or else None."""
    runtime = executor.runtime
    generating = runtime.generating if isinstance(runtime, BuiltIn) else None
    rolls = executor.version.inspection.rolling
    return generating.generator if rolls and isinstance(generating, Rolling) else None


def imported_modules() -> list[str]:
    """Return the names of the top-level modules that this process has imported."""
    return sorted({name.partition(".")[0] for name in list(sys.modules)})


def make_runtime(version: Version, path: Path) -> BuiltIn:
    """Return the version's runtime, with its framework imported and nothing loaded yet."""
    config = version.config
    files = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    name, model = choose_model(config, files)
    kind = RUNTIME_KINDS[name]
    _check_trust(version, kind.is_code([model]))
    options = parse_options(config.runtime_options, kind.options, "runtime_options")
    runtime: type[BuiltIn] = import_module(f"workers.runtimes.{kind.module}").RUNTIME
    made = runtime(options, model, config, version.trusted)
    begin_load(path, made)
    return made


def runtime_name(runtime: BuiltIn) -> str:
    """Return the name by which a config chooses this runtime."""
    module = type(runtime).__module__.removeprefix("workers.runtimes.")
    return next(name for name, kind in RUNTIME_KINDS.items() if kind.module == module)


def load_translator(version: Version, path: Path) -> tuple[Translator | None, Signature]:
    """Load the translator, and return it with the caller's signature. It is None for `raw`."""
    choice, model = version.config.translator or RAW, item_signature(version.config)
    _check_trust(version, translator_is_code(choice))
    translator = make_translator(choice, path)
    caller = translator.load(path, model) if translator else model
    if not isinstance(caller, Signature):
        problem = f"load must return the caller's Signature, got {type(caller).__name__}"
        raise InvalidConfig(problem, "translator")
    return translator, caller


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn what a model or its framework raises into InvalidConfig, naming the user's line."""
    try:
        yield
    except BatchlineError:
        raise
    except (Exception, SystemExit, BrokenProcess) as error:
        folder = f"{path.absolute()}/"
        frames = [f for f in extract_tb(error.__traceback__) if f.filename.startswith(folder)]
        place = (
            f"{frames[-1].filename.removeprefix(folder)}, line {frames[-1].lineno}"
            if frames
            else None
        )
        cause = f"{type(error).__name__}: {error}".replace(folder, "").strip()
        if isinstance(error, SystemExit):
            cause = f"the model exited with status {error.code!r}"
        raise InvalidConfig(f"loading failed: {cause[:2000]}", place) from error


def _check_precision(executor: Executor, device: str) -> None:
    """Raise InvalidConfig if an input that was inferred as FP32 changes an example's answer."""
    version, config = executor.version, executor.version.config
    inputs = config.signature.inputs
    names = rounded_inputs(config.examples, [s.name for s in inputs if s.datatype == "FP32"])
    if not names or executor.translator:
        return
    wide = tuple(replace(s, datatype="FP64") if s.name in names else s for s in inputs)
    config = replace(config, signature=replace(config.signature, inputs=wide))
    inspection = replace(version.inspection, caller_signature=item_signature(config))
    exact = Executor(
        replace(version, config=config, inspection=inspection), executor.runtime, None, device
    )
    answers = [
        each.run(example_items(each.version.signature, config.examples).blocks).rows()
        for each in (exact, executor)
    ]
    for right, served in zip(*answers, strict=True):
        if not (isinstance(right, dict) and isinstance(served, dict)):
            continue
        if any(difference(array, served.get(name), 1e-3) for name, array in right.items()):
            raise InvalidConfig(
                f"{names[0]!r} was inferred as FP32, which changes its example's answer; "
                "register the model again, or declare the datatype"
            )


def _check_trust(version: Version, is_code: bool) -> None:
    if is_code and not version.trusted:
        raise Forbidden(f"{version} runs code, and was not registered with --trust-code")
