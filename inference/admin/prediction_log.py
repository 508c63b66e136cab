"""Serves a model's page for its prediction log, from which the log is exported and deleted from."""

from datetime import UTC, datetime, time, timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.defaultfilters import pluralize
from django.urls import reverse

from batchline.core.errors import BatchlineError
from inference.models.log import READ_LOG
from inference.quality.log import erasure, export, status
from registry.admin.confirmation import confirm
from registry.admin.forms import PageForm
from registry.admin.pages import page, render, require, who
from registry.admin_site import VIEW_MODELS
from registry.models import RegisteredModel

_LOG = "registry/registeredmodel/<int:pk>/log/"


class LogExportForm(forms.Form):
    """Asks which days of the log to download, and in which format."""

    first_day = forms.DateField(required=False, widget=forms.DateInput({"type": "date"}))
    last_day = forms.DateField(
        required=False, widget=forms.DateInput({"type": "date"}), help_text="Days are in UTC."
    )
    version = forms.IntegerField(
        required=False, min_value=1, max_value=10**9, help_text="Left empty, all versions."
    )
    format = forms.ChoiceField(
        choices=[("parquet", "Parquet"), ("csv", "CSV"), ("jsonl", "JSON Lines")]
    )

    def selection(self) -> export.Selection:
        first, last = (
            day and datetime.combine(min(day, datetime(9998, 1, 1).date()), time(), UTC)
            for day in (self.cleaned_data["first_day"], self.cleaned_data["last_day"])
        )
        return export.Selection(self.cleaned_data["version"], first, last and last + timedelta(1))


class LogDeletionForm(PageForm):
    """Asks for the ids to delete."""

    ids = forms.CharField(
        widget=forms.Textarea({"rows": 6, "autofocus": True, "spellcheck": "false"}),
        help_text="One on each line: a request's id, or an item's own id.",
    )


@page(_LOG, "model_log", VIEW_MODELS)
def log_page(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    context = {"model": model, "tab": "log", "export_form": LogExportForm(), **status.status(model)}
    return render(request, "admin/inference/prediction_log.html", "Prediction log", **context)


@page(f"{_LOG}export/", "model_log_export", READ_LOG)
def export_log(request: HttpRequest, pk: int) -> Any:
    model, form = get_object_or_404(RegisteredModel, pk=pk), LogExportForm(request.GET)
    if form.is_valid():
        try:
            return export.download(request, model, form.cleaned_data["format"], form.selection())
        except BatchlineError as error:
            messages.error(request, str(error))
    for name, problems in form.errors.items():
        messages.error(request, f"{form[name].label}: {problems[0]}")
    return redirect("admin:model_log", pk)


@page(f"{_LOG}delete/", "model_log_delete", READ_LOG)
def delete_from_log(request: HttpRequest, pk: int) -> HttpResponse:
    require(request.user.has_perm("registry.change_modelversion"))
    model = get_object_or_404(RegisteredModel, pk=pk)

    def act(ids: str) -> None:
        given = [line.strip() for line in ids.splitlines() if line.strip()]
        rows = erasure.erase(model, given, who(request))["rows"]
        messages.success(request, f"Deleted {rows:,} row{pluralize(rows)}.")

    return confirm(
        request,
        f"Delete from the prediction log of {model}?",
        "Delete",
        consequences=lambda: [
            "The rows are removed for good, with their labels, their steps and a shadow's copies.",
            "An item's own id names that item in every request that has used it.",
        ],
        act=act,
        back=reverse("admin:model_log", args=[pk]),
        form_class=LogDeletionForm,
        danger=True,
        model=model,
    )
