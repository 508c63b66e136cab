"""Offers the candidates for a model of a table, and the items that probe them."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from copy import copy, deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from batchline.core.data.estimators import catboost_answer
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import DTYPES, Tensors
from workers.optimization.converters.tables import boosters, samples
from workers.optimization.converters.tables.ensembles import Ensemble
from workers.optimization.converters.tables.probes import TreeInputs, probing_items
from workers.optimization.converters.tables.samples import Stays
from workers.optimization.interface import Candidate, Converted, Inputs, Original, Unfit
from workers.runtimes.tabular.converted.conversion import FORMAT, Conversion
from workers.runtimes.tabular.converted.data import CellColumns, numbers
from workers.runtimes.tabular.converted.parts import Host
from workers.runtimes.tabular.converted.shortcut import ALWAYS_CONVERTED_ITEMS
from workers.runtimes.tabular.converted.transformers import Serial
from workers.runtimes.tabular.features import count_rows, is_raw

FILE = "model.table"
_TIMED_SIZES = (64, 256, 1024, 4096)


def candidates(original: Original) -> Iterator[Candidate]:
    yield Candidate("onnx", partial(_write, original, False))
    if original.version.config.runtime == "sklearn":
        yield Candidate("onnx-fp32", partial(_write, original, True), lossy=True)


def probes(original: Original) -> Iterable[Inputs]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runtime: Any = original.executor.runtime
        if original.version.config.runtime != "sklearn":
            features, known = runtime.features, runtime.features.categories.values
            trees = partial(_booster_inputs, original)
        else:
            features = runtime.feed.features
            known = {name: use.values for name, use in runtime.feed.uses.items()}
            trees = partial(_pipeline_inputs, runtime)
        return probing_items(original, features, known, trees)


def _write(original: Original, lossy: bool, folder: Path) -> Converted:
    config = original.version.config
    runtime: Any = original.executor.runtime
    if config.runtime_options.get("converted"):
        raise Unfit("it is converted already")
    with warnings.catch_warnings():
        # The samples hold values that the libraries warn of.
        warnings.simplefilter("ignore")
        try:
            if config.runtime == "sklearn":
                conversion, notes = _convert_pipeline(original, lossy)
            else:
                conversion, notes = _convert_booster(original), []
        except Stays as error:
            raise Unfit(f"the model stays as it is, since {error}") from error
        explains = runtime.contributing_columns() is not None
        keeps_library = bool(notes) or conversion.takes_frame or explains
        if keeps_library and not lossy:
            conversion.most_rows = _most_rows(original, conversion)
    if not keeps_library:
        if not is_raw(config):
            original.copy_files(folder, {runtime.model})
        config = replace(config, runtime="onnx-table", runtime_options={"file": FILE})
    else:
        original.copy_files(folder)
        config = replace(config, runtime_options=config.runtime_options | {"converted": FILE})
        if conversion.most_rows:
            notes.append(f"The library runs batches of over {conversion.most_rows:,} rows faster.")
    (folder / FILE).write_bytes(msgspec.msgpack.encode(conversion))
    return Converted(config, tuple(notes))


def _convert_pipeline(original: Original, lossy: bool) -> tuple[Conversion, list[str]]:
    # Boosters' own environments have no scikit-learn.
    from workers.optimization.converters.tables.pipelines import PipelineWalk

    runtime: Any = original.executor.runtime
    feed = runtime.feed
    host = Host(original.folder, runtime.estimator, runtime.answer, keeps_graphs=True)
    labels = dict(zip(feed.features.names, feed.fitted_names, strict=False))
    known = {labels.get(n, n): values for n, values in feed.features.categories.values.items()}
    walk = PipelineWalk(host, known, lossy)
    transformer, estimator = walk.convert(_library_sample(original))
    if lossy and not walk.rounded_any:
        raise Unfit("FP32 converts no more of it")
    if not walk.converted_any:
        raise Unfit(" ".join(walk.notes))
    specs = feed.trained_inputs()
    used = [spec for name, spec in specs.items() if feed.uses[name].readers]
    conversion = Conversion(
        FORMAT,
        transformer,
        estimator,
        columns=list(feed.features.names),
        row=feed.features.row,
        none_is_missing=[name for name, spec in specs.items() if spec.none_is_missing],
        takes_frame=walk.takes_frame or not all(map(_is_plain, used)),
    )
    conversion.open(host)
    return conversion, walk.notes


def _library_sample(original: Original) -> Any:
    """Return the largest batch in the form that the estimator gets."""
    runtime: Any = original.executor.runtime
    seen = []

    def record(data: Any) -> Tensors:
        seen.append(deepcopy(data))
        return runtime.answer(runtime.estimator, data)  # type: ignore[no-any-return]

    for batch in original.batches[:4]:
        runtime.feed.run(record, deepcopy(batch))
    return max(seen, key=len)


def _is_plain(spec: TensorSpec) -> bool:
    """Return whether a column reaches the estimator with the very values that callers send."""
    dtype = (spec.categories_dtype if spec.categorical else spec.dtype) or "object"
    if spec.shape or spec.datatype in ("DATETIME", "BYTES"):
        return False
    if spec.datatype == "STRING":
        return dtype.partition("[")[0] in ("object", "str", "string")
    narrower = dtype.lower().startswith(("float16", "float32"))
    return not narrower or np.dtype(DTYPES[spec.datatype]).name == dtype.lower()


def _convert_booster(original: Original) -> Conversion:
    runtime: Any = original.executor.runtime
    ensemble, matrix_of = _booster_inputs(original)
    data = matrix_of(original.batches[0])
    estimator = ensemble.estimator(data)
    features = runtime.features
    conversion = Conversion(FORMAT, Serial(), estimator, list(features.names), features.row)
    conversion.open(Host(original.folder, keeps_graphs=True))

    def library(matrix: Any) -> Tensors:
        if original.version.config.runtime == "catboost":
            return catboost_answer(runtime.booster, matrix)
        return {"prediction": runtime.run(matrix)}

    samples.copy_refusals(estimator, estimator.run, library, data)
    samples.require_same(estimator.run, library, data, 1e-5 if ensemble.sums_single else 1e-9)
    return conversion


def _booster_inputs(original: Original) -> TreeInputs:
    runtime: Any = original.executor.runtime
    ensemble: Ensemble
    if (name := original.version.config.runtime) == "xgboost":
        ensemble = boosters.of_xgboost(runtime.booster, runtime.rounds[1], runtime.missing)
    elif name == "lightgbm":
        ensemble = boosters.of_lightgbm(runtime.booster)
    else:
        return boosters.of_catboost(runtime.booster), partial(_catboost_matrix, runtime.features)
    return ensemble, runtime.features.matrix


def _catboost_matrix(features: Any, inputs: Tensors) -> Any:
    if features.row:
        return numbers(inputs[features.row])
    arrays = list(map(inputs.get, features.names))
    if any(array is not None and array.dtype == object for array in arrays):
        raise Stays("it does not take only numbers")
    return numbers(CellColumns(arrays, [], count_rows(inputs)))


def _pipeline_inputs(runtime: Any) -> TreeInputs:
    from workers.optimization.converters.tables.last_steps import reader_of
    from workers.optimization.converters.tables.pipelines import PlacedStep

    *steps, last = (placed.step for placed in PlacedStep(runtime.estimator).flat())
    if not (read := reader_of(last)):
        raise Stays("it has no trees")
    if (own := getattr(last, "_preprocessor", None)) is not None:
        steps.append(own)

    def matrix(data: Any) -> Tensors:
        for step in steps:
            data = step.transform(data)
        if samples.is_frame(data):
            data = data.assign(**dict.fromkeys(data.select_dtypes("category"), 0))
        return {"": numbers(data)}

    return read(last), lambda inputs: runtime.feed.run(matrix, inputs)[""]


def _most_rows(original: Original, conversion: Conversion) -> int | None:
    """Return the largest batch that the conversion runs faster than the library, if not all."""
    runtime: Any = copy(original.executor.runtime)
    batch, largest = original.batches[0], ALWAYS_CONVERTED_ITEMS
    for size in _TIMED_SIZES:
        rows = np.arange(size) % count_rows(batch)
        inputs = {name: array[rows] for name, array in batch.items()}
        converted = _seconds(partial(runtime.predict_converted, conversion, inputs))
        if converted > _seconds(partial(runtime.predict_in_library, inputs)):
            return largest
        if size >= original.version.max_items:
            break
        largest = size
    return None


def _seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)
