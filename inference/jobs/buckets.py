"""Reads a job's input from `s3://`, and writes its output there, where the operator allows it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

from django.conf import settings

from batchline.codecs.files.folders import is_hidden, pack
from batchline.core.errors import (
    BadRequest,
    BatchlineError,
    Conflict,
    Forbidden,
    NotFound,
    TooLarge,
)
from inference.jobs.options import InputFormat, JobOptions, format_of

MAX_OBJECTS = 100_000
# An output's metadata holds its job's id under this key, so that a retry may replace it.
_WRITER = "batchline-job"
_SETTINGS = {"input_url": "BATCHLINE_JOB_INPUT_URLS", "output_url": "BATCHLINE_JOB_OUTPUT_URLS"}


class _Address(NamedTuple):
    """A bucket's name and a key's segments. Nothing in a key is decoded, as in the AWS CLI."""

    bucket: str
    segments: tuple[str, ...]

    @property
    def key(self) -> str:
        return "/".join(self.segments)

    def holds(self, other: "_Address") -> bool:
        """Return whether the other address is this one, or lies below it."""
        start = other.segments[: len(self.segments)]
        return self.bucket.lower() == other.bucket.lower() and start == self.segments


def check_addresses(options: JobOptions) -> None:
    """Raise Forbidden or BadRequest unless a job may use the addresses in its options."""
    source = options.input_url and _allowed(options.input_url, "input_url")[0]
    if options.output_url:
        target, _ = _allowed(options.output_url, "output_url")
        if options.output_url.endswith("/") or not target.segments:
            raise BadRequest("name a file, not a folder", "output_url")
        if source and source.holds(target):
            raise BadRequest("the results would replace the input, or be part of it", "output_url")


def fetch(options: JobOptions, target: IO[bytes]) -> InputFormat:
    """Copy the input's object, or a zip of those below it, to `target`. Return its format."""
    url = options.input_url
    with _bucket(url, "input_url") as (address, bucket):
        if not url.endswith("/") and (found := _object(bucket, address)):
            kind = options.input_format or format_of(address.key, "input_url")
            _check_size(found["ContentLength"])
            with closing(found["Body"]) as body:
                shutil.copyfileobj(body, target, 2**20)
            return kind
        prefix = "".join(f"{segment}/" for segment in address.segments)
        objects, size = {}, 0
        for count, each in enumerate(bucket.objects.filter(Prefix=prefix)):
            if count == MAX_OBJECTS:
                raise TooLarge(f"more than {MAX_OBJECTS} objects lie below it", "input_url")
            name = each.key.removeprefix(prefix)
            if not name or name.endswith("/") or is_hidden(name):
                continue
            if {".", ".."} & {*re.split(r"[/\\]", name)}:
                raise BadRequest(f"the key {name[:200]!r} has a part `.` or `..`", "input_url")
            objects[name] = each
            _check_size(size := size + each.size)
        if not objects:
            raise NotFound(f"there is nothing at {url}")
        pack(((name, objects[name].get()["Body"]) for name in sorted(objects)), target)
        return options.input_format or "folder"


def check_vacant(options: JobOptions, job: str) -> None:
    """Raise Conflict if the job's output would replace an object, and was not asked to."""
    if not options.output_url or options.overwrite:
        return
    with _bucket(options.output_url, "output_url") as (address, bucket):
        try:
            writer = bucket.Object(address.key).metadata.get(_WRITER)
        except bucket.meta.client.exceptions.ClientError as error:
            # Credentials that may not read or list get 403, whether or not there is an object.
            if error.response["Error"]["Code"] == "403":
                raise Forbidden(
                    f"the server may not look whether {options.output_url} exists; to write it "
                    "all the same, set the option `overwrite`"
                ) from None
            if error.response["Error"]["Code"] == "404":
                return
            raise
    if writer != job:
        raise Conflict(f"{options.output_url} exists; to replace it, set the option `overwrite`")


def put(options: JobOptions, job: str, file: IO[bytes]) -> None:
    """Write a job's output. The object appears whole or not at all."""
    check_vacant(options, job)
    with _bucket(options.output_url, "output_url") as (address, bucket):
        file.seek(0)
        bucket.upload_fileobj(file, address.key, {"Metadata": {_WRITER: job}})


def _object(bucket: Any, address: _Address) -> dict[str, Any] | None:
    """Start to read an object. Return None if there is none, or it only marks a folder."""
    try:
        found = bucket.Object(address.key).get() if address.segments else None
    except bucket.meta.client.exceptions.NoSuchKey:
        return None
    return found if found and found["ContentLength"] else None


def _check_size(size: int) -> None:
    if size > (limit := settings.BATCHLINE_MAX_JOB_BYTES):
        raise TooLarge(f"the input is larger than {limit} bytes (BATCHLINE_MAX_JOB_BYTES)")


@contextmanager
def _bucket(url: str, field: str) -> Iterator[tuple[_Address, Any]]:
    """Provide an address and its bucket. It is checked again, since settings may have changed."""
    address, options = _allowed(url, field)
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from storages.backends.s3 import S3Storage

    try:
        yield address, S3Storage(**options).bucket
    except (Boto3Error, BotoCoreError, ClientError) as error:
        reply = getattr(error, "response", None) or {}
        cause = reply.get("Error", {}).get("Code") or type(error).__name__
        verb = "read" if field == "input_url" else "write"
        raise BatchlineError(f"cannot {verb} {url} ({cause})") from error


def _allowed(url: str, field: str) -> tuple[_Address, dict[str, Any]]:
    """Return an address, and the options of the longest allowed address that holds it."""
    bucket, _, key = url.removeprefix("s3://").removesuffix("/").partition("/")
    address = _Address(bucket, tuple(key.split("/")) if key else ())
    if not (url.startswith("s3://") and _is_plain((bucket, *address.segments))):
        message = "expected s3://BUCKET/KEY, with no `.`, `..`, `\\` or empty part in the key"
        raise BadRequest(message, field)
    setting = _SETTINGS[field]
    allowed = [each for each in getattr(settings, setting) if _location(each).holds(address)]
    if not allowed:
        raise Forbidden(f"this server may not use {url[:200]!r}: it is not under {setting}", field)
    # Whatever its endpoint is, since one server may have several names.
    if "bucket_name" in (options := settings.STORAGES["default"]["OPTIONS"]):
        store = _location(options)
        if store.holds(address) or address.holds(store):
            raise Forbidden("a job may not use batchline's own artifact store", field)
    if not all(map(find_spec, ("storages", "boto3"))):
        raise BadRequest('the server needs the s3 extra: uv pip install ".[s3]"', field)
    return address, max(allowed, key=lambda each: len(each["location"]))


def _location(options: Any) -> _Address:
    return _Address(options["bucket_name"], tuple(filter(None, options["location"].split("/"))))


def _is_plain(segments: tuple[str, ...]) -> bool:
    """Return whether every server would take these segments as they stand."""
    return all(s.isprintable() and "\\" not in s and s not in ("", ".", "..") for s in segments)
