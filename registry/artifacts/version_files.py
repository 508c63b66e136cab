"""Stores a version's files, and gives a worker a verified local folder of them."""

import hashlib
import io
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, BinaryIO, cast

from django.conf import settings
from django.core.files import File
from django.core.files.storage import FileSystemStorage, storages
from django.db import transaction
from filelock import FileLock

from batchline.codecs.files.source_files import whole_digest
from batchline.core.errors import BatchlineError, Unavailable
from batchline.reserve import release_reserve
from registry.artifacts.ownership import check_owner, may_delete
from registry.artifacts.storage import bucket_errors as bucket_errors
from registry.artifacts.storage import download
from registry.models import Artifact, Dataset, Evaluation
from registry.models.fields import storable


class _HashingReader(io.BufferedIOBase):
    """Hashes what is read. It cannot seek, so a store reads each byte once, in order."""

    def __init__(self, file: IO[bytes], progress: Callable[[int], object] | None) -> None:
        self._file, self._progress = file, progress
        self.digest = hashlib.sha256()
        self.count = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        chunk = self._file.read(-1 if size is None else size)
        self.digest.update(chunk)
        self.count += len(chunk)
        if self._progress:
            self._progress(len(chunk))
        return chunk


def list_files(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def store_folder(
    folder: Path, source: str = "", progress: Callable[[int], object] | None = None
) -> Artifact:
    """Stream every file of `folder` into the store, and return the saved Artifact.

    `progress` is called with each chunk's size. On any error, what was stored is deleted.
    """
    opened = ((path, (folder / path).open("rb")) for path in list_files(folder))
    return _store(opened, source, progress)


def store_file(path: str, file: IO[bytes]) -> Artifact:
    """Store the rest of an open file as `store_folder` would."""
    return _store([(path, nullcontext(file))], "", None)


def _store(
    files: Iterable[tuple[str, AbstractContextManager[IO[bytes]]]],
    source: str,
    progress: Callable[[int], object] | None,
) -> Artifact:
    artifact = Artifact(files=[], size=0, source=storable(source)[:500])
    try:
        check_owner()
        for path, opened in files:
            entry: dict[str, object] = {"path": path}
            # Listed first, so that a file cut short is deleted with the rest.
            artifact.files.append(entry)
            with bucket_errors(), opened as file:
                reader = _HashingReader(file, progress)
                storages["default"].save(f"{artifact.uid}/{path}", File(cast(BinaryIO, reader)))
            entry |= {"size": reader.count, "sha256": reader.digest.hexdigest()}
            artifact.size += reader.count
        artifact.digest = whole_digest({file["path"]: file["sha256"] for file in artifact.files})
        artifact.save()
    except BaseException as error:
        delete_files(artifact.uid, artifact.paths)
        if isinstance(error, OSError):
            raise BatchlineError(f"cannot store the files: {error.strerror or error}") from error
        raise
    return artifact


def delete_if_unused(artifact: Artifact) -> None:
    """Delete an artifact that nothing uses. Its files are deleted at commit."""
    release_reserve(settings.BATCHLINE_HOME)
    with transaction.atomic():
        deleted, _ = Artifact.unused().filter(pk=artifact.pk).delete()
        if deleted:
            transaction.on_commit(lambda: _delete_own_files(artifact))


def delete_file_of(instance: Dataset | Evaluation, **_signal: object) -> None:
    """Delete the file of a data set or an evaluation that has been deleted."""
    pk = instance.artifact_id if isinstance(instance, Dataset) else instance.results_id
    for artifact in Artifact.objects.filter(pk=pk or 0):
        delete_if_unused(artifact)


def _delete_own_files(artifact: Artifact) -> None:
    if may_delete():
        delete_files(artifact.uid, artifact.paths)


def local_folder(artifact: Artifact) -> Path:
    """Return a local folder that holds the artifact, after checking each file's digest.

    An artifact in a bucket is downloaded to a cache in the home.
    """
    storage = storages["default"]
    if isinstance(storage, FileSystemStorage):
        folder = Path(storage.path(artifact.uid))
        _verify(artifact, folder)
        return folder
    cache: Path = settings.BATCHLINE_HOME.path / "cache"
    cache.mkdir(exist_ok=True)
    folder = cache / artifact.uid
    with FileLock(cache / f"{artifact.uid[:2]}.lock"):
        try:
            _verify(artifact, folder)
        except BatchlineError:
            shutil.rmtree(folder, ignore_errors=True)
            _trim_cache(cache, artifact.size)
            _download(artifact, folder)
        folder.touch()
    return folder


def _download(artifact: Artifact, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="part-") as scratch:
        partial = Path(scratch) / "files"
        for path in artifact.paths:
            (partial / path).parent.mkdir(parents=True, exist_ok=True)
            # A file that the store lacks is left out here, and named by the check below.
            with bucket_errors(), suppress(FileNotFoundError):
                download(f"{artifact.uid}/{path}", partial / path)
        _verify(artifact, partial)
        partial.rename(folder)


def _trim_cache(cache: Path, needed: int) -> None:
    """Delete the least recently loaded folders, until `needed` more bytes fit in the cache."""
    folders = [p for p in cache.iterdir() if p.is_dir() and not p.name.startswith("part-")]
    for folder in sorted(folders, key=lambda p: -p.stat().st_mtime):
        needed += sum(p.stat().st_size for p in folder.rglob("*"))
        if needed > settings.BATCHLINE_CACHE_BYTES:
            shutil.rmtree(folder, ignore_errors=True)


def _verify(artifact: Artifact, folder: Path) -> None:
    for file in artifact.files:
        path = folder / file["path"]
        if not path.is_file():
            raise BatchlineError("missing from the artifact store", file["path"])
        if _sha256(path) != file["sha256"]:
            raise BatchlineError("its digest differs from the registered one", file["path"])


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def delete_files(uid: str, paths: list[str]) -> None:
    """Delete an artifact's files. Any that fail are left for `registry.artifacts.collection`."""
    storage = storages["default"]
    if isinstance(storage, FileSystemStorage):
        shutil.rmtree(storage.path(uid), ignore_errors=True)
    else:
        with suppress(Unavailable), bucket_errors():
            for path in paths:
                storage.delete(f"{uid}/{path}")
