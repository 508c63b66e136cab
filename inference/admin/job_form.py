"""Defines the form that starts a job."""

from contextlib import suppress
from typing import IO, Any, cast

import msgspec
from django import forms
from django.conf import settings
from django.http import HttpRequest

from batchline.core.errors import BadRequest, BatchlineError
from inference.models import Job
from registry.admin.forms import PageForm, with_labels


class ColumnNamesField(forms.CharField):
    """Takes names that are separated by commas."""

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, tuple | list) else value

    def clean(self, value: Any) -> list[str]:
        return [name.strip() for name in super().clean(value).split(",") if name.strip()]


class JobReadingFields(forms.Form):
    """Asks how to read a job's file."""

    sheet = forms.CharField(required=False, help_text="If several sheets of a workbook have data.")
    encoding = forms.CharField(
        required=False,
        help_text="For text that is not UTF-8. Excel's plain CSV is cp1252 in western Europe and "
        "the Americas, and its Unicode text is utf-16.",
    )
    decimal = forms.ChoiceField(
        label="Decimal mark",
        required=False,
        choices=[("", "As the file shows"), (".", "Point: 1.5"), (",", "Comma: 1,5")],
    )
    date_order = forms.ChoiceField(
        label="Order of dates",
        required=False,
        choices=[
            ("", "As the file shows"),
            ("dmy", "Day first (dmy): 31/12/2024"),
            ("mdy", "Month first (mdy): 12/31/2024"),
            ("ymd", "Year first (ymd): 24/12/31"),
        ],
    )
    columns = ColumnNamesField(
        label="Vector's columns",
        required=False,
        help_text="For a model that takes one vector and does not name its elements: the columns "
        "that fill it, in the model's order. * says that the file has that order.",
    )
    input_format = forms.ChoiceField(
        required=False,
        choices=[
            ("", "As the file's name shows"),
            ("csv", "CSV"),
            ("excel", "Excel"),
            ("parquet", "Parquet"),
            ("jsonl", "JSON Lines"),
            ("npz", "npz"),
            ("images", "Images"),
            ("recordings", "Recordings"),
        ],
    )

    def reading(self) -> list[forms.BoundField]:
        """Return the fields that say how to read the file."""
        names = ("sheet", "encoding", "decimal", "date_order", "columns", "input_format")
        return [self[name] for name in names]


class StartJobForm(JobReadingFields, PageForm):
    """Asks for a new job's version and options. `uploads_of` reads the files."""

    input_url = forms.CharField(
        label="Or an address",
        required=False,
        widget=forms.TextInput({"placeholder": "s3://bucket/rows.parquet"}),
        help_text="A file or a folder in a bucket that this server may read.",
    )
    model = forms.CharField(
        widget=forms.TextInput({"list": "refs", "autocomplete": "off"}),
        help_text="As iris, iris@staging or iris@3. The job stays on the version that this is now.",
    )
    format = forms.ChoiceField(
        label="Results as",
        choices=[("csv", "CSV"), ("jsonl", "JSON Lines"), ("parquet", "Parquet")],
    )
    keep = ColumnNamesField(
        label="Columns to keep",
        required=False,
        help_text="Written beside each result. Separate names with commas, or write * for all. "
        "If this is empty, the columns that are ids are kept.",
    )
    outputs = ColumnNamesField(required=False, help_text="Empty for all.")
    parameters = forms.CharField(required=False, help_text='For every row, as {"top_k": 3}.')
    output_url = forms.CharField(
        label="Also write to",
        required=False,
        widget=forms.TextInput({"placeholder": "s3://bucket/scored.csv"}),
        help_text="A file in a bucket that this server may write.",
    )
    overwrite = forms.BooleanField(
        label="Overwrite", required=False, help_text="Replace a file that is at that address."
    )
    callback_url = forms.CharField(
        label="Callback URL", required=False, help_text="Is told when the job ends."
    )

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not settings.BATCHLINE_JOB_INPUT_URLS:
            del self.fields["input_url"]
        if not settings.BATCHLINE_JOB_OUTPUT_URLS:
            del self.fields["output_url"], self.fields["overwrite"]

    def refuse(self, error: BatchlineError) -> None:
        """Show an error. The files are no field, so one about them stands above the form."""
        super().refuse(BadRequest(error.message) if error.path == "file" else error)

    def running(self) -> list[forms.BoundField]:
        """Return the fields that say how to run the rows."""
        names = ["model", "format", "keep", "outputs", "parameters"]
        names += ["output_url", "overwrite", "callback_url"]
        return [self[name] for name in names if name in self.fields]


def initial_of(job: Job) -> dict[str, Any]:
    """Return the values with which the form would start this job again."""
    options = job.options
    parameters = msgspec.json.encode(options.parameters).decode() if options.parameters else ""
    own = {"model": job.ref, "callback_url": job.callback_url, "parameters": parameters}
    # The format was that of the earlier file, and another may be chosen.
    return msgspec.structs.asdict(options) | own | {"input_format": ""}


def uploads_of(request: HttpRequest) -> list[tuple[str, IO[bytes]]]:
    """Return the uploaded files with their names, which for a folder's files are paths."""
    alone, in_folder = request.FILES.getlist("file"), request.FILES.getlist("folder")
    paths: list[str] = []
    with suppress(msgspec.DecodeError):
        paths = msgspec.json.decode(request.POST.get("folder_paths", ""), type=list[str])
    if len(paths) != len(in_folder):
        paths = [file.name or "" for file in in_folder]
    names = [*(file.name or "" for file in alone), *paths]
    return list(zip(names, cast(list[IO[bytes]], [*alone, *in_folder]), strict=True))


def in_form_words(message: str) -> str:
    """Name the options that a job's error mentions by their labels in the form."""
    return with_labels(message, StartJobForm.base_fields)
