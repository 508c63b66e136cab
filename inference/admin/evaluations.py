"""Serves the admin's pages for a model's evaluations and data sets."""

from collections.abc import Mapping
from typing import Any

from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse

from batchline.core.errors import BatchlineError, NotFound
from batchline.core.names import Ref
from inference.admin.evaluation_form import EvaluateForm
from inference.admin.job_form import uploads_of
from inference.quality.evaluation import datasets, lifecycle, wording
from inference.quality.evaluation.describe import describe_evaluation, without_data
from inference.quality.metrics.tasks import METRICS
from registry.admin.confirmation import confirm
from registry.admin.forms import PageForm, with_labels
from registry.admin.pages import page, render, who
from registry.models import Dataset, Evaluation, RegisteredModel
from registry.versions.resolve import resolve

_MODEL = "registry/registeredmodel/<int:pk>"
_VIEW, _CHANGE = "registry.view_modelversion", "registry.change_modelversion"
_PER_PAGE = 50


@page(f"{_MODEL}/evaluations/", "model_evaluations", _VIEW)
def evaluations_page(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    rows = lifecycle.evaluations_of(model).defer("report_json")
    shown = Paginator(rows, _PER_PAGE).get_page(request.GET.get("page"))
    names = [n for each in METRICS.values() for n in each if any(n in r.metrics for r in shown)]
    return render(
        request,
        "admin/inference/evaluations.html",
        "Evaluations",
        model=model,
        tab="evaluations",
        shown=shown,
        names=names,
        rows=[(row, [wording.figure(row.metrics.get(name)) for name in names]) for row in shown],
        datasets=datasets.kept_by(model),
    )


@page(f"{_MODEL}/evaluations/add/", "model_evaluate", _CHANGE)
def evaluate_page(request: HttpRequest, pk: int) -> HttpResponse:
    """Start an evaluation. The query's `version` and `dataset`, or `from`, fill the form in."""
    model = get_object_or_404(RegisteredModel, pk=pk)
    initial: dict[str, Any] = request.GET.dict()
    if uid := initial.get("from"):
        earlier = _find(model, uid)
        kept = earlier.dataset_name if earlier.dataset and earlier.dataset.kept else ""
        initial = earlier.options | {"version": earlier.version.number, "dataset": kept}
        # The format was that of the earlier file, and another may be chosen.
        initial |= {"input_format": ""} | ({"save_as": ""} if kept else {})
    form = EvaluateForm(model, request.POST if request.method == "POST" else None, initial=initial)
    if form.is_valid():
        fields, sent = dict(form.cleaned_data), uploads_of(request)
        try:
            version = resolve(Ref(model.name, fields.pop("version")))
            row = lifecycle.start(version, sent, fields, who(request))
        except BatchlineError as error:
            form.refuse(error)
        else:
            return redirect("admin:model_evaluation", pk, row.uid)
    context: dict[str, Any] = {"model": model, "tab": "evaluations", "form": form}
    return render(request, "admin/inference/evaluate.html", "Evaluate a version", **context)


@page(f"{_MODEL}/evaluations/<slug:uid>/", "model_evaluation", _VIEW)
def evaluation_page(request: HttpRequest, pk: int, uid: str) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    found = describe_evaluation(row := _find(model, uid))
    found = found if request.user.has_perm(_CHANGE) else without_data(found)
    return render(
        request,
        "admin/inference/evaluation.html",
        f"{row.version} on {row.dataset_name}",
        model=model,
        row=row,
        found=found,
        error=found["error"] and _in_form_words(found["error"]["message"]),
        percent=100 * found["done_rows"] // (found["rows"] or 1),
        **_findings(found) if found["status"] == "done" else {},
    )


@page(f"{_MODEL}/evaluations/<slug:uid>/delete/", "model_evaluation_delete", _CHANGE)
def delete_evaluation_page(request: HttpRequest, pk: int, uid: str) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    row = _find(model, uid)
    said = f"The metrics that it stores on {row.version}, as {row.prefix}/NAME, are removed, or go "
    said += "back to those of an earlier evaluation."
    return _confirm(request, model, f"the {row}", said, lambda: lifecycle.delete_evaluation(row))


@page(f"{_MODEL}/datasets/<slug:name>/delete/", "model_dataset_delete", _CHANGE)
def delete_dataset_page(request: HttpRequest, pk: int, name: str) -> HttpResponse:
    row = get_object_or_404(Dataset, model=pk, name=name, kept=True)
    said = "Its rows are deleted, and cannot be brought back. Its evaluations and metrics stay."
    return _confirm(request, row.model, str(row), said, lambda: datasets.delete_dataset(row))


def _confirm(
    request: HttpRequest, model: RegisteredModel, what: str, consequence: str, act: Any
) -> HttpResponse:
    return confirm(
        request,
        f"Delete {what}",
        "Delete",
        consequences=lambda: [consequence],
        act=act,
        back=reverse("admin:model_evaluations", args=[model.pk]),
        form_class=PageForm,
        danger=True,
        model=model,
    )


def _find(model: RegisteredModel, uid: str) -> Evaluation:
    try:
        return lifecycle.find_evaluation(model, uid)
    except NotFound:
        raise Http404 from None


def _in_form_words(message: str) -> str:
    return with_labels(message, EvaluateForm.base_fields)


def _findings(found: Mapping[str, Any]) -> dict[str, Any]:
    """Lay out a finished evaluation. A cell of the matrix is shaded by its share of its row."""
    metrics = dict(found["metrics"])
    matrix = metrics.pop("confusion_matrix", [])
    return {
        "metrics": {name: wording.figure(value) for name, value in metrics.items()},
        "undefined": {name: _in_form_words(why) for name, why in found["undefined"].items()},
        "method": wording.method(found),
        "gaps": wording.gaps(found),
        "matrix": [
            (name, [(count, 50 * count // (total or 1)) for count in counts])
            for name, counts, total in zip(found["classes"], matrix, map(sum, matrix), strict=True)
        ],
        "groups": [
            (wording.group_name(g), g, [wording.figure(g["metrics"].get(n)) for n in metrics])
            for g in found["groups"]
        ],
    }
