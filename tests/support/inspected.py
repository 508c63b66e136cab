"""Inspect and load a source as a worker does, without a registry or a queue."""

from dataclasses import dataclass
from pathlib import Path

from batchline.core.config.version_config import parse_config
from batchline.core.data.checks import check_rows
from batchline.core.versions import Version
from workers.lifecycle.inspection import steps
from workers.lifecycle.inspection.process import inspect_version
from workers.lifecycle.loading import explained, load_version


@dataclass
class Inspected:
    version: Version
    folder: Path
    sample: object = None

    @property
    def config(self):
        return self.version.config

    @property
    def inspection(self):
        return self.version.inspection

    def run(self, *rows):
        """Each item's outputs or error, from one run of a newly loaded version."""
        items = check_rows(self.version.signature, rows)
        assert not items.errors
        return self.executor().run(items.blocks).rows()

    def executor(self):
        return load_version(self.version, self.folder, "cpu")


def pending(config=None, trusted=True):
    return Version("uid", "model", 1, parse_config(config), trusted=trusted)


def inspected(source, config=None, trusted=True):
    """`source` is a folder, or a file that stands for its folder."""
    folder = source if source.is_dir() else source.parent
    outcome = inspect_version(pending(config, trusted), folder, "cpu", lambda: True)
    return _of(outcome, trusted, folder)


def loaded(source, config=None, trusted=True, device="cpu", sample=None):
    """As `inspected`, but in this process: quicker, for a model that neither exits nor hangs."""
    folder = source if source.is_dir() else source.parent
    reports = []
    with explained(folder):
        steps.inspect(pending(config, trusted), folder, device, reports.append, sample)
    outcome = reports[-1]
    assert outcome.final
    return _of(outcome, trusted, folder)


def _of(outcome, trusted, folder):
    version = Version("uid", "model", 1, outcome.config, outcome.inspection, trusted)
    return Inspected(version, folder, outcome.sample)
