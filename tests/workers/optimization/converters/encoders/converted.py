"""Write a converter's candidates and inspect them as versions, in this process."""

from importlib import import_module

import msgspec
import numpy as np
import pytest

from batchline.core.data.checks import check_rows
from tests.support.inspected import loaded
from workers.optimization.converters.encoders import CONVERTERS
from workers.optimization.interface import Original, Unfit


class Converting:
    """`device` is only what the converter is told: everything runs on `runs_on`."""

    def __init__(self, source, rows, scratch, config=None, device="cpu", runs_on="cpu"):
        self.version = version = loaded(source, config, device=runs_on)
        self.executor = executor = version.executor()
        self._scratch, self._runs_on = scratch, runs_on
        batches = executor.batches_of(check_rows(version.version.signature, rows).blocks)
        original = Original(version.version, version.folder, device, executor, rows, batches, True)
        converter = import_module(CONVERTERS[version.config.runtime].module)
        self.candidates = {each.name: each for each in converter.candidates(original)}
        self.probes = list(converter.probes(original))

    def write(self, name):
        """Return the candidate, inspected. It must batch, and look the same to callers."""
        (folder := self._scratch / name).mkdir()
        config = msgspec.to_builtins(self.candidates[name].write(folder).config)
        trusted = config["runtime"] == "pytorch"
        config = msgspec.json.decode(msgspec.json.encode(config))
        made = loaded(folder, config, trusted, self._runs_on)
        ours, theirs = made.inspection, self.version.inspection
        assert ours.caller_signature == theirs.caller_signature
        assert (ours.runs_alone, ours.keys_apart) == (theirs.runs_alone, theirs.keys_apart)
        assert made.config.translator == self.version.config.translator
        return made

    def why_unfit(self, name):
        with pytest.raises(Unfit) as refusal:
            self.write(name)
        return str(refusal.value)


def answers(executor, rows):
    """Each row's outputs or error, from one run."""
    items = check_rows(executor.version.signature, rows)
    assert not items.errors
    return executor.run(items.blocks).rows()


def column(rows, name):
    return np.array([row[name] for row in rows])


def assert_alike(expected, got, tolerance=1e-4):
    """The same rows fail, and the others agree."""
    for ours, theirs in zip(expected, got, strict=True):
        assert isinstance(ours, dict) == isinstance(theirs, dict), (ours, theirs)
        for name, value in ours.items() if isinstance(ours, dict) else ():
            assert theirs[name].shape == value.shape
            if value.dtype.kind == "f":
                np.testing.assert_allclose(theirs[name], value, tolerance, tolerance)
            else:
                np.testing.assert_array_equal(theirs[name], value)


def cosines(ours, theirs):
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
