"""Defines `batchline predict`, which runs a file as a job and writes its results."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchline.cli import setup_django
from batchline.cli._progress import JobProgress
from batchline.cli._tables import printable, with_flags
from batchline.core.errors import BatchlineError

if TYPE_CHECKING:
    from batchline.client.interfaces import JobService

SOME_ROWS_FAILED = 3

# Enough to sit out the restart of a web process.
_RETRIES = 12

Job = Mapping[str, Any]


class _PathOrUrl(click.Path):
    """A local path, or an address in `s3://`, which stays a string."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from batchline.codecs.files.folders import is_bucket_url

        return value if is_bucket_url(value) else super().convert(value, param, ctx)


@click.command("predict")
@click.argument("ref")
@click.argument("file", type=_PathOrUrl(exists=True, path_type=Path))
@click.option(
    "-o",
    "--out",
    type=_PathOrUrl(dir_okay=False, allow_dash=True, path_type=Path),
    metavar="OUT",
    default="-",
    help="Write the results to this file or s3:// address, and not to stdout.",
)
@click.option("--overwrite", is_flag=True, help="Replace an object that is at OUT in s3://.")
@click.option(
    "--format",
    type=click.Choice(["jsonl", "csv", "parquet"]),
    help="Of the results. By default OUT's suffix says, or else jsonl.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="COLUMN",
    help="Write it beside each result; '*' for all. By default, the columns that are ids.",
)
@click.option("--outputs", multiple=True, metavar="NAME", help="Write only these outputs.")
@click.option("--parameters", metavar="JSON", help="Parameters for every row.")
@click.option(
    "--columns",
    multiple=True,
    metavar="COLUMN",
    help="Those that fill a vector input, in the model's order; '*' if the file has that order.",
)
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="The decimal mark, where a CSV is unclear."
)
@click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy", "ymd"]),
    help="Of day, month and year, where dates such as 01/02/2024 are unclear.",
)
@click.option("--sheet", metavar="NAME", help="The workbook's sheet, if several have data.")
@click.option("--encoding", metavar="NAME", help="Of text that is not UTF-8, such as cp1252.")
@click.option(
    "--input-format",
    type=click.Choice(["jsonl", "csv", "excel", "parquet", "npz", "images", "recordings"]),
    help="By default FILE's suffix says.",
)
@click.option("--callback-url", default="", metavar="URL", help="Is told when the job ends.")
def command(ref: str, file: Path | str, out: Path | str, **options: Any) -> None:
    """Run every row of FILE on REF as a job, and write one result a row, in order.

    FILE is CSV or JSON Lines (gzip too), Excel, Parquet or npz, an image or a recording, or a
    folder or an archive of Parquet parts, images or recordings. It may be an s3:// address that the
    server allows. For several columns or outputs, repeat the option or use commas. Ctrl-C cancels
    the job.

    The exit status is 0 if every row succeeded, 3 if some failed, and 1 if there is no output.

    \b
    Example:
      batchline predict iris flowers.csv -o scored.csv --keep plot
    """
    from inference.jobs.options import output_format_of

    for name in ("keep", "columns", "outputs"):
        options[name] = [each for given in options[name] for each in given.split(",") if each]
    options["format"] = options["format"] or output_format_of(str(out), str(out)) or "jsonl"
    options["overwrite"] = options["overwrite"] or None
    if isinstance(out, str):
        options["output_url"] = out
    else:
        _check_target(file, out, options["format"])
    jobs = _open_jobs()
    try:
        job = jobs.create(ref, file, **options)
        _say(f"job {job['id']} on {job['model']}@{job['version']}")
        try:
            job = _follow(partial(jobs.get, job["id"]))
        except KeyboardInterrupt:
            with suppress(BatchlineError):
                jobs.cancel(job["id"])
            raise
        if job["status"] != "done":
            reason = job["error"]["message"] if job["error"] else "the job was cancelled"
            name = file if isinstance(file, str) else file.name
            raise BatchlineError(printable(with_flags(reason)), printable(name))
        if isinstance(out, str):
            _say(f"wrote {printable(out)}")
        elif out == Path("-") or _is_stream(out):
            with click.open_file(str(out), "wb") as stream:
                jobs.download(job["id"], stream)
        else:
            existed = out.exists()
            jobs.download(job["id"], out.resolve())
            if existed:
                _say(f"replaced {printable(str(out))}")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BatchlineError(error.strerror or str(error), error.filename) from error
    counts = "".join(f", {count:,} {code}" for code, count in sorted(job["error_counts"].items()))
    _say(f"{job['rows']:,} rows: {job['rows'] - job['errors']:,} ok{counts}")
    sys.exit(SOME_ROWS_FAILED if job["errors"] else 0)


def _open_jobs() -> "JobService":
    from batchline.client.connection import Connection
    from batchline.client.jobs import RemoteJobs

    if connection := Connection.from_environment():
        connection.retries = _RETRIES
        return RemoteJobs(connection)
    setup_django()
    from inference.jobs.local import LocalJobs

    return LocalJobs()


def _is_stream(out: Path) -> bool:
    """Return whether `out` is a pipe or a device, which is written to and not replaced."""
    return out.exists() and not out.is_file()


def _lies_among_parts(out: Path, folder: Path | str) -> bool:
    if not (isinstance(folder, Path) and out.resolve().is_relative_to(folder.resolve())):
        return False
    return any(part.resolve() != out.resolve() for part in folder.rglob("*.parquet"))


def _check_target(file: Path | str, out: Path, form: str) -> None:
    """Refuse an output that cannot be written, before the job has run."""
    if out == Path("-"):
        if form == "parquet" and sys.stdout.isatty():
            raise BatchlineError("Parquet is not for a terminal; name a file with -o")
    elif isinstance(file, Path) and out.exists() and out.samefile(file):
        raise BatchlineError("the results would replace the input", str(out))
    elif form == "parquet" and _lies_among_parts(out, file):
        raise BatchlineError("the results would become a part of the input", str(out))
    elif not _is_stream(out) and not os.access(out.parent, os.W_OK | os.X_OK):
        raise BatchlineError("its folder does not exist, or cannot be written to", str(out))


def _follow(fetch: Callable[[], Job]) -> Job:
    """Poll a job until it ends, and show its progress and notes meanwhile."""
    with JobProgress() as progress:
        while True:
            progress.show(job := fetch())
            if job["status"] not in ("pending", "running"):
                return job
            time.sleep(0.1)


def _say(text: str) -> None:
    click.echo(text, err=True)
