"""Defines and parses the options that a user chooses for a job."""

import codecs
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw

from batchline.codecs.native.json_body import read_parameters
from batchline.core.config.options import Options, parse_options
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.errors import BadRequest

# A folder comes as an archive, and holds Parquet parts or else images or recordings.
InputFormat = Literal["jsonl", "csv", "excel", "parquet", "npz", "images", "recordings", "folder"]
OutputFormat = Literal["jsonl", "csv", "parquet"]
DateOrder = Literal["dmy", "mdy", "ymd"]
Names = Annotated[tuple[Annotated[str, Meta(max_length=256)], ...], Meta(max_length=10_000)]

_SUFFIXES: dict[InputFormat, tuple[str, ...]] = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv", ".tsv", ".txt"),
    "excel": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "parquet": (".parquet", ".pq"),
    "npz": (".npz",),
    "folder": (".zip", ".tar", ".tgz"),
}
# What people may ask for by name, and must not get as JSON Lines.
_NOT_WRITTEN = (".arrow", ".feather", ".gz", ".npy", ".npz", ".tsv", ".xls", ".xlsx", ".zip")
# Python's codecs that no file is saved in.
_NOT_ENCODINGS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape")


class JobOptions(Options, frozen=True):
    """The options that say how a job reads its input file and what its output holds."""

    format: OutputFormat = "jsonl"
    # If this is None, the format is taken from the file's name.
    input_format: InputFormat | None = None
    # Input columns that are written beside each result; * is all. With none, those that are ids.
    keep: Names = ()
    # The columns that fill the one vector input, in the model's order.
    columns: Names = ()
    decimal: Literal[".", ","] | None = None
    date_order: DateOrder | None = None
    sheet: Annotated[str, Meta(max_length=256, pattern=r"^[^\x00]*$")] = ""
    encoding: Annotated[str, Meta(max_length=64)] = ""
    outputs: Names = ()
    parameters: Parameters = {}
    # Addresses in a bucket: of the input, if none was uploaded, and of a copy of the output.
    input_url: Annotated[str, Meta(max_length=1200)] = ""
    output_url: Annotated[str, Meta(max_length=1200)] = ""
    # Whether the output may replace an object that is at that address.
    overwrite: bool = False


def read_options(fields: Mapping[str, Any]) -> JobOptions:
    """Parse the fields of a form or a command line. `parameters` is JSON; empty means unset."""
    given = {name: value for name, value in fields.items() if value}
    if text := given.get("parameters"):
        if not text.lstrip().startswith("{") and text.strip() != "null":
            raise BadRequest('expected a JSON object, such as {"top_k": 3}', "parameters")
        given["parameters"] = read_parameters(Raw(text.encode(errors="replace")), Limits())
    if isinstance(text := given.get("overwrite"), str):
        given["overwrite"] = {"true": True, "false": False}.get(text.lower(), text)
    if url := given.get("output_url"):
        named = output_format_of(url, "output_url")
        if named and given.setdefault("format", named) != named:
            raise BadRequest(f"the results are {given['format']}, not {named}", "output_url")
    options = parse_options(given, JobOptions)
    if options.encoding:
        _check_encoding(options.encoding)
    return options


def format_of(name: str, place: str = "file") -> InputFormat:
    """Return the input format that a file's name implies, or raise BadRequest."""
    for kind, suffixes in _SUFFIXES.items():
        if name.lower().removesuffix(".gz").removesuffix(".gzip").endswith(suffixes):
            return kind
    known = ", ".join(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)
    raise BadRequest(
        f"cannot tell the format of {name[:200]!r}: save it as one of {known}, "
        "or give its input format",
        place,
    )


def output_format_of(name: str, place: str) -> OutputFormat | None:
    """Return the format that an output's name implies. Raise BadRequest if it is not written."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in _NOT_WRITTEN:
        raise BadRequest(f"cannot write {suffix}; use .jsonl, .csv or .parquet", place)
    formats: dict[str, OutputFormat] = {
        ".csv": "csv", ".parquet": "parquet", ".pq": "parquet", ".jsonl": "jsonl",
    }  # fmt: skip
    return formats.get(suffix)


def _check_encoding(name: str) -> None:
    try:
        # Only an encoding of text can do this.
        "a".encode(name)
        known = codecs.lookup(name).name not in _NOT_ENCODINGS
    except (LookupError, ValueError):
        known = False
    if not known:
        examples = "cp1252, latin-1, utf-16 or shift_jis"
        raise BadRequest(f"unknown encoding {name!r}; use a name such as {examples}", "encoding")
