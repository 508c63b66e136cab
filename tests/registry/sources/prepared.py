"""Prepares a source for a test, and checks that preparing it again changes nothing."""

from batchline.core.config.runtime_kinds import choose_model
from batchline.core.config.version_config import parse_config
from registry.sources import prepare


def prepared(*paths, config=None, **options):
    """Return the version's files with their contents, and its config."""
    with prepare(paths, parse_config(config), **options) as first:
        files = _contents(first.folder)
        choose_model(first.config, sorted(files))
        with prepare([first.folder], first.config) as second:
            assert (_contents(second.folder), second.config) == (files, first.config)
    return files, first.config


def _contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
