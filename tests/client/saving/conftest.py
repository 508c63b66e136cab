import itertools

import numpy as np
import pytest

from batchline.client.example.sampling import sample_example
from batchline.client.saving import save_model
from batchline.core.config.options import to_data
from batchline.core.data.checks import check_rows
from tests.support.inspected import loaded
from tests.workers.runtimes.frames import rows_of
from tests.workers.runtimes.served import assert_same


class Saved:
    """A model that the client has saved, and what a worker makes of its files."""

    def __init__(self, folder, model, example, trust_code):
        folder.mkdir()
        self.folder, self.trusted = folder, trust_code
        self.model = save_model(model, folder, example, trust_code)
        self.sample = None if example is None else sample_example(example, self.model, True)
        self.config = self.model.config
        self.files = {f.name: f.read_bytes() for f in folder.rglob("*") if f.is_file()}
        self.packages = {pin.partition("==")[0] for pin in self.config.environment.requirements}

    def assert_serves(self, rows, **expected):
        """The worker gives `expected` for the rows, and so does the client's own check."""
        version = loaded(self.folder, to_data(self.config), self.trusted, sample=self.sample)
        if self.model.inputs:
            inputs = self.model.inputs(rows)
            items = [dict(zip(inputs, r, strict=True)) for r in zip(*inputs.values(), strict=True)]
        else:
            items = [{"x": row} for row in rows] if isinstance(rows, np.ndarray) else rows_of(rows)
        checked = check_rows(version.version.signature, items)
        assert checked.errors == {}
        served = version.executor().run(checked.blocks).rows()
        assert [row for row in served if not isinstance(row, dict)] == []
        own = self.model.answer(rows)
        for name, values in (*expected.items(), *own.items()):
            assert_same([row[name] for row in served], np.asarray(values))
        return version


@pytest.fixture
def save(tmp_path):
    folders = (tmp_path / f"saved-{n}" for n in itertools.count())
    return lambda model, example=None, trust_code=False: Saved(
        next(folders), model, example, trust_code
    )
