"""Defines the form that starts an evaluation."""

from typing import Any

from django import forms

from batchline.core.errors import BadRequest, BatchlineError
from inference.admin.job_form import ColumnNamesField, JobReadingFields
from inference.quality.evaluation.datasets import kept_by
from registry.admin.forms import PageForm
from registry.models import ModelVersion, RegisteredModel


class EvaluateForm(JobReadingFields, PageForm):
    """Asks for a version, labelled rows and the options. `uploads_of` reads the files."""

    version = forms.TypedChoiceField(coerce=int)
    dataset = forms.ChoiceField(
        label="Kept data set", required=False, help_text="It remembers its label and its options."
    )
    label = forms.CharField(
        label="Label column",
        required=False,
        help_text="It holds the right answers, and never reaches the model. For images in a "
        "folder for each class, write: folder.",
    )
    by = forms.CharField(
        label="Split by", required=False, help_text="A column. Each value gets its own metrics."
    )
    save_as = forms.CharField(
        label="Keep the file as",
        required=False,
        help_text="A name, such as holdout. Without one, the file is deleted afterwards.",
    )
    positive = forms.CharField(
        label="Positive class",
        required=False,
        help_text="Of two classes, the one that f1 is about. By default 1, yes or the second.",
    )
    task = forms.ChoiceField(
        required=False,
        choices=[
            ("", "As the outputs show"),
            ("classification", "Classification"),
            ("regression", "Regression"),
        ],
    )
    output = forms.CharField(required=False, help_text="If several may be the prediction.")
    classes = ColumnNamesField(
        required=False,
        help_text="If the labels name the classes otherwise than the model does: those names, in "
        "the model's order, with commas.",
    )
    parameters = forms.CharField(required=False, help_text="For every row, as JSON.")

    def __init__(self, model: RegisteredModel, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        fields: Any = self.fields
        fields["version"].choices = [(n, f"{model}@{n}") for n in ModelVersion.ready_numbers(model)]
        names = [(each.name, each.name) for each in kept_by(model)]
        fields["dataset"].choices = [("", "None: use a file"), *names]

    def refuse(self, error: BatchlineError) -> None:
        """Show an error. The files are no field, so one about them stands above the form."""
        super().refuse(BadRequest(error.message) if error.path == "file" else error)

    def labelling(self) -> list[forms.BoundField]:
        """Return the fields that say which columns to use, and whether to keep the file."""
        return [self[name] for name in ("label", "by", "save_as")]

    def judging(self) -> list[forms.BoundField]:
        """Return the fields that say how to judge the answers."""
        return [self[name] for name in ("positive", "task", "output", "classes", "parameters")]
