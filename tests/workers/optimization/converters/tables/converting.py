"""Convert a model of a table in this process, and hold the result against the library."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import numpy as np

from batchline.core.data.batchifiers import split
from batchline.core.data.checks import check_rows
from batchline.core.versions import Version
from tests.support.inspected import Inspected, loaded
from tests.workers.runtimes.frames import pickled, rows_of
from workers.execution.executor import Executor
from workers.lifecycle.inspection import steps
from workers.optimization.converters.tables import converter
from workers.optimization.interface import Original


@dataclass
class Pair:
    original: Original
    converted: Executor
    notes: tuple
    folder: Path

    @property
    def runtime(self):
        return self.converted.version.config.runtime

    def stays(self):
        """The classes of the steps that were not converted."""
        return [n.partition("(")[2].partition(")")[0] for n in self.notes if " stays " in n]

    def results(self, rows):
        """What the library and the conversion give for each row that the signature takes."""
        signature = self.original.version.signature
        refused = check_rows(signature, rows).errors
        items = check_rows(signature, [row for at, row in enumerate(rows) if at not in refused])
        runs = [each.run(items.blocks).rows() for each in (self.original.executor, self.converted)]
        return list(zip(*runs, strict=True))

    def assert_same(self, rows, tolerance=1e-12):
        """Return how many rows both refuse. The library may only step in for those."""
        runtime = self.converted.runtime
        library = getattr(runtime, "predict_in_library", None)

        def only_errors(inputs):
            library(inputs)
            raise AssertionError("the conversion failed on a batch that the library answers")

        with patch.object(runtime, "predict_in_library", only_errors, create=True):
            results = self.results(rows)
        refused = [(own, got) for own, got in results if not isinstance(own, dict)]
        assert [repr(got) for _, got in refused] == [repr(own) for own, _ in refused]
        answered = [(own, got) for own, got in results if isinstance(own, dict)]
        assert [got for _, got in answered if not isinstance(got, dict)] == []
        for name in answered[0][0] if answered else ():
            own, got = (np.array([pair[side][name] for pair in answered]) for side in (0, 1))
            if own.dtype.kind == "f":
                scale = np.abs(own[np.isfinite(own)]).max()
                np.testing.assert_allclose(got, own, rtol=tolerance, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(got, own)
        return len(refused)

    def assert_exact(self, rows, tolerance=1e-12):
        """On these rows and on the probes."""
        self.assert_same([*rows, *converter.probes(self.original)], tolerance)


def original_of(version: Inspected, rows):
    executor = version.executor()
    blocks = check_rows(version.version.signature, rows[:64]).blocks
    batches = [executor.model_inputs(batch) for batch in split(blocks, 16)]
    return Original(version.version, version.folder, "cpu", executor, rows[:64], batches, True)


def convert(version: Inspected, rows, name="onnx"):
    """Write the candidate, and inspect and load it as a version. It answers all batches."""
    original = original_of(version, rows)
    folder = Path(mkdtemp(dir=version.folder.parent))
    (candidate,) = (each for each in converter.candidates(original) if each.name == name)
    with patch.object(converter, "_most_rows", lambda *_: None):
        written = candidate.write(folder)
    trusted = version.version.trusted and written.config.runtime != "onnx-table"
    reports = []
    steps.inspect(
        Version("new", "model", 2, written.config, trusted=trusted), folder, "cpu", reports.append
    )
    made = Version("new", "model", 2, reports[-1].config, reports[-1].inspection, trusted)
    assert made.signature == version.version.signature
    assert not made.inspection.runs_alone
    return Pair(original, Inspected(made, folder).executor(), written.notes, folder)


def converted(model, data, folder, name="onnx", save=pickled, config=None):
    """Register a fitted model and convert it. Return the pair, and the data as a caller's rows."""
    (folder := folder / "original").mkdir()
    save(model, folder)
    rows = rows_of(data) if hasattr(data, "iloc") else [{"x": row} for row in data.tolist()]
    return convert(loaded(folder, config), rows, name), rows
