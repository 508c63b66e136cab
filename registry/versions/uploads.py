"""Registers a version from an upload to the admin or the management API."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from django.conf import settings
from django.core.files.move import file_move_safe
from django.core.files.uploadedfile import TemporaryUploadedFile, UploadedFile
from msgspec.structs import replace

from batchline.client.example.files import sample_file
from batchline.core.config.inferred import inferred_settings
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import BadRequest, Forbidden, TooLarge
from batchline.core.metadata import Registration
from batchline.core.names import check_name
from batchline.core.samples.sample import TrainingSample
from registry.models import ModelVersion
from registry.sources import SourceLimits, prepare
from registry.teams.reach import EVERYTHING, Reach
from registry.versions.publish import create_version

Upload: TypeAlias = "UploadedFile[bytes]"


def why_untrusted(has_permission: bool) -> str | None:
    """Return why a user who comes over HTTP may not trust code, or None if they may."""
    if not settings.BATCHLINE_ALLOW_CODE:
        return "this server accepts no code: it was not started with BATCHLINE_ALLOW_CODE=1"
    if not has_permission:
        return (
            "trusting code needs a permission of its own: a key made with --may-trust-code, "
            "or in the admin 'Can register versions that run code'"
        )
    return None


def grant_trust(asked: bool, has_permission: bool) -> bool:
    """Return `asked`, but raise Forbidden if trust is asked for and not allowed."""
    if asked and (reason := why_untrusted(has_permission)):
        raise Forbidden(reason)
    return asked


def check_upload_size(size: int) -> None:
    limit = settings.BATCHLINE_MAX_UPLOAD_BYTES
    if size > limit:
        raise TooLarge(f"the upload is larger than {limit} bytes (BATCHLINE_MAX_UPLOAD_BYTES)")


def register_upload(
    name: str,
    files: Sequence[tuple[str, Upload]],
    source: str,
    config: VersionConfig,
    *,
    trust_code: bool,
    created_by: str,
    origin: str = "",
    reach: Reach = EVERYTHING,
    registration: Registration = Registration(),  # noqa: B008 (it is frozen)
) -> ModelVersion:
    """Create the next version of `name`, from files under their relative paths or from `source`.

    `origin` is where the sender says that the files came from. It is recorded, and never fetched.
    """
    reach.check_model(check_name(name, "model"))
    if files and source:
        raise BadRequest("send files or a source, not both")
    if not files and not source:
        raise BadRequest("send the model's files, or an hf:org/repo source", "file")
    check_upload_size(sum(file.size or 0 for _, file in files))
    limits = SourceLimits(settings.BATCHLINE_MAX_UNPACKED_BYTES, settings.BATCHLINE_MAX_FILES)
    with tempfile.TemporaryDirectory(dir=scratch()) as folder:
        for path, file in files:
            _place(file, Path(folder), path)
        with prepare(
            source or [Path(folder)],
            config,
            allowed_urls=settings.BATCHLINE_ALLOWED_URLS,
            limits=limits,
            scratch=scratch(),
        ) as prepared:
            uploaded = origin or ", ".join(path for path, _ in files)
            inferred = registration.inferred + inferred_settings(config, prepared.config)
            return create_version(
                name,
                prepared.folder,
                prepared.config,
                trust_code=trust_code,
                created_by=created_by,
                source=prepared.label if source else uploaded,
                reach=reach,
                registration=replace(registration, inferred=inferred),
            )


def sample_upload(file: Upload, keep_rows: bool, options: Mapping[str, Any]) -> TrainingSample:
    """Return the training sample of an uploaded example. The file itself is not kept."""
    with as_file(file) as path:
        limit = settings.BATCHLINE_MAX_UNPACKED_BYTES
        return sample_file(path, file.name or "", keep_rows, options, limit, path.parent)


@contextmanager
def as_file(file: Upload) -> Iterator[Path]:
    """Provide an upload as a temporary file, in a folder of its own."""
    with tempfile.TemporaryDirectory(dir=scratch()) as folder:
        _place(file, Path(folder), "upload")
        yield Path(folder, "upload")


def scratch() -> Path:
    """Return the folder for temporary files. The system's own is often small or in memory."""
    folder: Path = settings.BATCHLINE_HOME.path / "scratch"
    folder.mkdir(exist_ok=True)
    return folder


def _place(file: Upload, folder: Path, path: str) -> None:
    parts = path.split("/")
    if {"", ".", ".."} & set(parts) or "\\" in path or not path.isprintable() or len(parts) > 32:
        raise BadRequest(
            f"{path[:200]!r} is not a plain relative path, as onnx/model.onnx is", "path"
        )
    target = folder.joinpath(*parts)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file, TemporaryUploadedFile):
            file_move_safe(file.temporary_file_path(), str(target))
        else:
            with target.open("xb") as copy:
                copy.writelines(file.chunks())
    except (FileExistsError, NotADirectoryError):
        raise BadRequest(f"two files claim the path {path[:200]!r}", "file") from None
    except OSError as error:
        raise BadRequest(f"cannot keep {path[:200]!r}: {error.strerror}", "file") from error
