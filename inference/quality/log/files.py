"""Saves, opens and deletes the log's files, which lie under `log/UID/` in the artifact store."""

import io
import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from django.core.files import File
from django.core.files.storage import FileSystemStorage, storages

from inference.models import LogFile
from inference.models.log import LOG_FORMAT
from registry.artifacts.ownership import LOG_FOLDER
from registry.artifacts.storage import bucket_errors, open_stored
from registry.models import ModelVersion

logger = logging.getLogger(__name__)

# A search reads the row groups that hold its hits.
_GROUP_BYTES = 4 * 2**20
_REPETITIVE = ["id", "index", "source", "pipeline", "step", "key", "status", "error_code", "part"]


class DamagedFile(FileNotFoundError):
    """A file of the log is no Parquet file. To a reader, it is as good as lost."""


def folder_of(version: ModelVersion) -> str:
    return f"{LOG_FOLDER}/{version.uid}"


def save(version: ModelVersion, table: pa.Table) -> LogFile:
    """Store a table that has rows, and return a row that describes the file but is not saved."""
    content = pa.BufferOutputStream()
    pq.write_table(
        table.replace_schema_metadata({"format": str(LOG_FORMAT), "version": str(version)}),
        content,
        row_group_size=max(len(table) * _GROUP_BYTES // table.nbytes, 1),
        compression=dict.fromkeys(_compressible(table.schema), "snappy"),
        write_batch_size=2**16,
        use_dictionary=[*_REPETITIVE, "own_hash", "parameters"],
        write_statistics=["time"],
    )
    data, times = content.getvalue(), pc.min_max(table["time"]).as_py()
    path = f"{folder_of(version)}/{times['min']:%Y%m%dT%H%M%S}-{secrets.token_hex(8)}.parquet"
    try:
        with bucket_errors():
            storages["default"].save(path, File(pa.BufferReader(data)))
    except Exception:
        # What was written of it would keep a disk full.
        if isinstance(storages["default"], FileSystemStorage):
            delete(path)
        raise
    return LogFile(
        version=version,
        path=path,
        rows=len(table),
        size=len(data),
        memory=table.nbytes,
        first_time=times["min"],
        last_time=times["max"],
    )


def _compressible(schema: pa.Schema) -> Iterator[str]:
    """Yield Parquet's paths of the columns that hold no floats. Those would hardly shrink."""
    for path, kind in zip(schema.names, schema.types, strict=True):
        while pa.types.is_list(kind):
            path, kind = f"{path}.list.element", kind.value_type
        if not pa.types.is_floating(kind):
            yield path


def delete(path: str) -> None:
    with bucket_errors():
        storages["default"].delete(path)


@contextmanager
def opened(path: str, whole: bool = False) -> Iterator[pq.ParquetFile]:
    """Open a file. Raise FileNotFoundError, even in the middle of a read, if it has been replaced.

    From a bucket, each read is a request. So say if most of the file is wanted, `whole`.
    """
    storage = storages["default"]
    with bucket_errors():
        if isinstance(storage, FileSystemStorage):
            source = pa.OSFile(storage.path(path))
        elif whole:
            with _as_missing(), closing(open_stored(path)) as stream:
                source = pa.BufferReader(stream.read())
        else:
            source = _Ranges(storage.open(path))
        with closing(source):
            try:
                parquet = pq.ParquetFile(source, pre_buffer=False)
            except pa.ArrowInvalid as error:
                logger.warning("%s in the artifact store is damaged: %s", path, error)
                raise DamagedFile(path) from error
            yield parquet


def read_all(path: str) -> pa.Table:
    with opened(path, whole=True) as file:
        return file.read(use_threads=False).replace_schema_metadata()


@contextmanager
def _as_missing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (getattr(error, "response", None) or {}).get("Error", {}).get("Code") == "NoSuchKey":
            raise FileNotFoundError from error
        raise


class _Ranges(io.RawIOBase):
    """Reads an object in a bucket, with a request for each range."""

    def __init__(self, stored: Any) -> None:
        self._object = stored.obj
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._object.content_length)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        if not size:
            return b""
        last = self._position + size - 1 if size > 0 else ""
        with _as_missing():
            data: bytes = self._object.get(Range=f"bytes={self._position}-{last}")["Body"].read()
        self._position += len(data)
        return data
