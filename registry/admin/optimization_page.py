"""Builds the form and the template context of the admin's page that optimizes a version."""

from typing import Any

from django import forms

from batchline.client.example.files import READING_OPTIONS
from batchline.core.optimization import HEADS
from registry.admin.forms import PageForm, ReadingFields
from registry.models import ModelVersion


class OptimizeForm(ReadingFields, PageForm):
    """Asks for the rows to check on, and whether loss is allowed."""

    data = forms.FileField(  # type: ignore[assignment]
        required=False,
        help_text="Optional. Real rows to check each candidate on, in any file that a job takes. "
        "The file is deleted afterwards, and no value of it is shown.",
    )
    allow_loss = forms.BooleanField(
        required=False,
        help_text="Also try INT8, FP16 and BF16, and accept answers that differ a little. This "
        "needs real rows.",
    )
    field_order = ["data", "allow_loss"]
    # These are folded away, under the others.
    reading_options = READING_OPTIONS


def optimization_panels(version: ModelVersion) -> dict[str, Any]:
    """Return a version's latest optimization, and the one that made it."""
    latest = (rows.order_by("pk").last() for rows in (version.optimizations, version.made_by))
    return {"optimizations": [*filter(None, latest)], "optimization_heads": HEADS}
