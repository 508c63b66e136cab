"""What a user points at or uploads, as the folder and config of a version. Needs no Django."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from batchline.core.config import VersionConfig
from registry.sources import files
from registry.sources.files import SourceLimits

__all__ = ["Prepared", "SourceLimits", "prepare"]


@dataclass(frozen=True)
class Prepared:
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
    """Gather a source into a folder that lasts as long as the block."""
    with TemporaryDirectory(prefix="source-", dir=scratch) as temporary:
        work = Path(temporary)
        if isinstance(source, str):
            raise files.InvalidConfig("expected hf:org/repo or hf:org/repo@revision", "source")
        found = files.unwrap(files.gather(source, limits))
        label = ", ".join(path.resolve().name for path in source)
        yield Prepared(files.link(found, work / "files"), config, label)
