"""Turns the files, archive or URL that a user gives into the folder and config of a version.

This package needs no Django, so the client uses it too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from batchline.codecs.files.source_files import Files, SourceLimits, gather, link
from batchline.core.config.version_config import VersionConfig
from registry.sources import archives, mlflow, triton
from registry.sources.contents import recognise
from registry.sources.files import below, unwrap
from registry.sources.other_servers import refuse_dropped_settings
from registry.sources.overlay import only_marker
from registry.sources.remote import describe_remote, is_model_url

__all__ = ["Prepared", "SourceLimits", "prepare"]


@dataclass(frozen=True)
class Prepared:
    """A source that is ready to register: its folder, its config and its origin."""

    # Holds links to the files.
    folder: Path
    config: VersionConfig
    # Where the files came from, for people to read.
    label: str


@contextmanager
def prepare(
    source: str | Sequence[Path],
    config: VersionConfig,
    *,
    allowed_urls: Sequence[str] | None = (),
    limits: SourceLimits = SourceLimits(),  # noqa: B008 (it is frozen)
    scratch: Path | None = None,
    show_progress: bool = False,
) -> Iterator[Prepared]:
    """Gather a source into a temporary folder, which lasts as long as the `with` block.

    A string is never read as a path. It is a remote model's URL, which is not called here, or an
    `hf:` source, which is fetched if `allowed_urls` is None or allows it. Preparing the result
    again changes nothing, so a client and then its server may both do it.
    """
    with TemporaryDirectory(prefix="source-", dir=scratch) as temporary:
        work = Path(temporary)
        if isinstance(source, str) and is_model_url(source):
            yield Prepared(work, describe_remote(source, config, work), source)
            return
        if isinstance(source, str):
            # The hub's client is slow to import.
            from registry.sources.hub import download

            files, label = download(source, config, allowed_urls, limits, work / "fetched")
        else:
            files = _local_files(source, config, limits, work / "unpacked", show_progress)
            label = ", ".join(path.resolve().name for path in source)
        refuse_dropped_settings(files, config)
        files, config = _read_settings(files, config)
        yield Prepared(link(files, work / "files"), recognise(files, config), label)


def _local_files(
    paths: Sequence[Path], config: VersionConfig, limits: SourceLimits, spare: Path, progress: bool
) -> Files:
    files = gather(paths, limits)
    name = next(iter(files))
    chosen = config.runtime_options.get("file")
    if len(files) == 1 and archives.is_archive(name) and name != chosen:
        archives.unpack(name, files[name], spare, limits, progress)
        files = gather([spare], limits)
    return unwrap(files, chosen)


def _read_settings(files: Files, config: VersionConfig) -> tuple[Files, VersionConfig]:
    if config.runtime != "python":
        for tool in (mlflow, triton):
            folder = only_marker(sorted(files), tool.MARKER)
            # What lies below a model.py is that model's to load.
            if folder == "" or (folder and "model.py" not in files):
                read: tuple[Files, VersionConfig] = tool.read_folder(below(files, folder), config)
                return read
    return files, config
