"""Defines and parses the options that a user chooses for a job."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw

from batchline.codecs.native.json_body import read_parameters
from batchline.core.config.options import Options, parse_options
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.errors import BadRequest

InputFormat = Literal["jsonl", "csv", "parquet", "npz", "images"]
OutputFormat = Literal["jsonl", "csv", "parquet"]
Names = Annotated[tuple[Annotated[str, Meta(max_length=256)], ...], Meta(max_length=10_000)]

_SUFFIXES: dict[InputFormat, tuple[str, ...]] = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv", ".tsv", ".txt"),
    "parquet": (".parquet", ".pq"),
    "npz": (".npz",),
    "images": (".zip", ".tar", ".tar.gz", ".tgz"),
}


class JobOptions(Options, frozen=True):
    """The options that say how a job reads its input file and what its output holds."""

    format: OutputFormat = "jsonl"
    # If this is None, the format is taken from the file's name.
    input_format: InputFormat | None = None
    # Input columns that are written beside each result.
    keep: Names = ()
    # The columns that fill the one vector input, in the model's order.
    columns: Names = ()
    decimal: Literal[".", ","] | None = None
    outputs: Names = ()
    parameters: Parameters = {}


def read_options(fields: Mapping[str, Any]) -> JobOptions:
    """Parse the fields of a form or a command line. `parameters` is JSON; empty means unset."""
    given = {name: value for name, value in fields.items() if value}
    if text := given.get("parameters"):
        given["parameters"] = read_parameters(Raw(text.encode(errors="replace")), Limits())
    return parse_options(given, JobOptions)


def format_of(name: str) -> InputFormat:
    """Return the input format that a file's name implies, or raise BadRequest."""
    for kind, suffixes in _SUFFIXES.items():
        if name.lower().endswith(suffixes):
            return kind
    known = ", ".join(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)
    raise BadRequest(
        f"cannot tell the format of {name[:200]!r}: save it as one of {known}, "
        "or give its input format",
        "file",
    )
