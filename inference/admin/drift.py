"""Serves the admin pages that show a model's drift, and that set a version's reference."""

from typing import IO, Any, cast

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import Exists, OuterRef
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_POST

from batchline.core.errors import BatchlineError
from batchline.core.names import LIVE
from inference.admin.drift_charts import bar_pairs, score_chart
from inference.models import DriftWatch
from inference.quality.drift import monitor, reference, report, watch
from registry.admin.confirmation import confirm
from registry.admin.forms import PageForm, ReadingFields
from registry.admin.pages import page, render, who
from registry.admin_site import VIEW_MODELS
from registry.models import ModelVersion, RegisteredModel

# Those who have it may also read the training sample.
_CHANGE = "registry.change_modelversion"
_VERSION = "registry/modelversion/<int:pk>/reference/"
_COLUMNS_A_PAGE, _DRAWN, _VERSIONS_LISTED = 50, 6, 8


class ReferenceForm(ReadingFields, PageForm):
    """Asks for the file that is to be a version's reference, and how to read it."""

    file = forms.FileField(help_text="Any file that a job takes. It is deleted afterwards.")
    columns = forms.CharField(
        label="Vector's columns",
        required=False,
        help_text="For a model that takes one vector and does not name its elements: the columns "
        "that fill it, in the model's order, with commas between.",
    )

    def clean_columns(self) -> list[str]:
        return [name.strip() for name in self.cleaned_data["columns"].split(",") if name.strip()]


@page("registry/registeredmodel/<int:pk>/drift/", "model_drift", VIEW_MODELS)
def model_drift(request: HttpRequest, pk: int) -> HttpResponse:
    """Show the last check of the version that is asked for, that has drifted, or that is live."""
    model = get_object_or_404(RegisteredModel, pk=pk)
    ready = model.versions.filter(status=ModelVersion.Status.READY).order_by("-number")
    checks = DriftWatch.objects.filter(version=OuterRef("pk"), checked_at__isnull=False)
    asked = request.GET.get("version", "")[:9]
    choices = (
        ready.filter(number=int(asked) if asked.isdecimal() else 0),
        ready.filter(Exists(checks.filter(summary__drifted=True))),
        ready.filter(aliases__name=LIVE),
        ready,
    )
    context: dict[str, Any] = {"model": model, "tab": "drift"}
    if version := next(filter(None, (rows.first() for rows in choices)), None):
        numbers = ready.values_list("number", flat=True)
        listed = {version.number, *numbers[:_VERSIONS_LISTED], *numbers.filter(Exists(checks))}
        context |= {"version": version, "numbers": sorted(listed), **_findings(request, version)}
    return render(request, "admin/inference/drift.html", "Drift", **context)


@page(_VERSION, "set_reference", _CHANGE)
def set_reference(request: HttpRequest, pk: int) -> HttpResponse:
    version = get_object_or_404(ModelVersion, pk=pk)
    posted = request.method == "POST"
    form = ReferenceForm(request.POST, request.FILES) if posted else ReferenceForm()
    if form.is_valid():
        file = form.cleaned_data["file"]
        try:
            sent = [(file.name, cast(IO[bytes], file))]
            reference.set_reference(version, sent, form.cleaned_data, who(request))
        except BatchlineError as error:
            form.refuse(error)
        else:
            return redirect(_url(version))
    context = {"version": version, "form": form, "back": _url(version)}
    return render(request, "admin/inference/reference.html", "Set the reference", **context)


@page(f"{_VERSION}remove/", "remove_reference", _CHANGE)
def remove_reference(request: HttpRequest, pk: int) -> HttpResponse:
    version = get_object_or_404(ModelVersion, pk=pk)
    effect = f"The statistics of its file are deleted. {version} is then compared with its example,"
    return confirm(
        request,
        f"Remove the reference of {version}",
        "Remove",
        consequences=lambda: [f"{effect} if it has one."],
        act=lambda: reference.remove_reference(version),
        back=_url(version),
        form_class=PageForm,
        danger=True,
    )


@page(f"{_VERSION}ignore/", "ignore_drift", _CHANGE)
@require_POST
def ignore_drift(request: HttpRequest, pk: int) -> HttpResponse:
    """Ignore the column that the field `ignore` names, or count again the one that `count` does."""
    version = get_object_or_404(ModelVersion, pk=pk)
    names = {*watch.find_watch(version).ignored, *request.POST.getlist("ignore")}
    try:
        report.ignore_columns(version, [*names.difference(request.POST.getlist("count"))])
    except BatchlineError as error:
        messages.error(request, str(error))
    return redirect(_url(version))


def _url(version: ModelVersion) -> str:
    return f"{reverse('admin:model_drift', args=[version.model_id])}?version={version.number}"


def _findings(request: HttpRequest, version: ModelVersion) -> dict[str, Any]:
    """Return what the page shows of a version. It reads no log, and so is cheap to refresh."""
    log, found = version.config.log, monitor.last_report(version)
    context: dict[str, Any] = {
        "reference": reference.describe_reference(version),
        "logs": bool(log and log.percent),
        "report": found,
        "checked_at": watch.find_watch(version).checked_at,
    }
    columns = sorted(
        found["columns"] if found else (), key=lambda c: (not c["drifted"], -(c["score"] or 0))
    )
    chosen = [column for column in columns if column["name"] == request.GET.get("column")]
    name = chosen[0]["name"] if chosen else ""
    if points := watch.history(version, name):
        title = f"Score of {name}" if name else "Highest score"
        context["chart"] = score_chart(title, points, timezone.now())
    reads_log = request.user.has_perm("inference.read_log")
    if not reads_log:
        report.without_new_values(columns)
    if reads_log or request.user.has_perm(_CHANGE):
        context["drawn"] = [
            (column["name"], column["distribution"]["of"], bar_pairs(column["distribution"]))
            for column in chosen or columns[:_DRAWN]
            if "distribution" in column
        ]
    listed = Paginator(columns, _COLUMNS_A_PAGE).get_page(request.GET.get("page"))
    return context | {"page": listed, "chosen": name}
