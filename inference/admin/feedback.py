"""Serves a model's Quality page, and the form that takes a file of labels."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from batchline.core.errors import BatchlineError
from batchline.core.releases.requirements import LOWER_IS_BETTER
from inference.jobs.lifecycle import check_size
from inference.models.log import READ_LOG
from inference.quality.feedback import child, labels
from inference.quality.feedback.describe import describe_quality
from registry.admin.forms import PageForm, ReadingFields
from registry.admin.pages import page, render
from registry.models import RegisteredModel

_COLOURS = ("first", "second", "warn", "good")
_PERIODS = {"day": timedelta(days=1), "hour": timedelta(hours=1)}
_MOST_ROWS = 31


class LabelsForm(ReadingFields, PageForm):
    """Asks for a table of labels, and how to read it."""

    file = forms.FileField(
        help_text="CSV, Excel, Parquet or JSON Lines, with the columns request_id, id and label. "
        "One of the ids is enough if it tells the item."
    )
    label = forms.CharField(
        label="Column of labels", required=False, max_length=256, help_text="If it is not label."
    )
    date_order = None  # type: ignore[assignment]
    field_order = ("file", "label")


class Line(NamedTuple):
    """One version's values of a metric, as SVG paths."""

    version: int
    colour: str
    path: str
    dots: str


class MetricChart(NamedTuple):
    """A line chart, in which a period is one unit wide and the plot is 100 units high."""

    metric: str
    width: int
    lines: list[Line]
    # From top to bottom, and from left to right.
    marks: list[float]
    times: list[str]


@page("registry/registeredmodel/<int:pk>/quality/", "model_quality", "registry.view_modelversion")
def quality_view(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    quality = describe_quality(model, request.user.has_perm(READ_LOG))
    versions: list[Any] = quality["versions"]
    by = request.GET.get("by", "")
    if by not in _PERIODS:
        by = "day" if any(len(version["days"]) > 2 for version in versions) else "hour"
    series = {each["version"]: each[f"{by}s"] for each in versions if each[f"{by}s"]}
    series = dict([*series.items()][: len(_COLOURS)])
    metrics = list(dict.fromkeys(name for version in versions for name in version["metrics"]))
    periods = [
        period | {"version": number, "shown": _shown(period["time"], by)}
        for number, each in series.items()
        for period in each
    ]
    periods.sort(key=lambda period: period["time"], reverse=True)
    return render(
        request,
        "admin/inference/feedback/quality.html",
        "Quality",
        model=model,
        tab="quality",
        quality=quality,
        logs=labels.logs(model),
        metrics=metrics,
        by=by,
        charts=[chart for name in metrics if (chart := _chart(name, series, by))],
        periods=periods[: _MOST_ROWS * len(series)],
    )


@page(
    "registry/registeredmodel/<int:pk>/feedback/", "model_feedback", "inference.add_feedbacklabel"
)
def feedback_view(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    form = LabelsForm(request.POST, request.FILES) if request.method == "POST" else LabelsForm()
    if form.is_valid():
        fields = dict(form.cleaned_data)
        file = fields.pop("file")
        try:
            check_size(file.size)
            reply = child.take_upload(model, file.name, file, fields)
        except BatchlineError as error:
            form.refuse(error)
        else:
            said = "Of {rows:,} rows, {accepted:,} were accepted, {empty:,} had no label and "
            said += "{failed:,} failed."
            level = messages.WARNING if reply["failed"] else messages.SUCCESS
            messages.add_message(request, level, said.format(**reply))
            for failure in reply["failures"][:5]:
                messages.warning(request, f"Row {failure['row']}: {failure['message']}")
            return redirect("admin:model_quality", model.pk)
    template = "admin/inference/feedback/send.html"
    return render(request, template, "Send labels", model=model, tab="quality", form=form)


def _shown(time: str, by: str) -> str:
    return time[: 10 if by == "day" else 16].replace("T", " ")


def _chart(metric: str, series: dict[int, Sequence[Any]], by: str) -> MetricChart | None:
    values = {
        number: {p["time"]: p["metrics"][metric] for p in periods if metric in p["metrics"]}
        for number, periods in series.items()
    }
    times = sorted({time for each in values.values() for time in each})
    if not times:
        return None
    first = datetime.fromisoformat(times[0])
    places = {time: (datetime.fromisoformat(time) - first) // _PERIODS[by] for time in times}
    every = [value for each in values.values() for value in each.values()]
    # From 0, so that a small change looks small.
    low = min(0, *every)
    high = (max(every) * 1.1 or 1) if metric in LOWER_IS_BETTER else 1
    lines = []
    for colour, (number, own) in zip(_COLOURS, values.items(), strict=False):
        points = [
            f"{places[t] + 0.5} {100 * (high - v) / (high - low):.2f}" for t, v in own.items()
        ]
        if points:
            dots = "".join(f"M{point}h0" for point in points)
            lines.append(Line(number, colour, "M" + "L".join(points), dots))
    ends = [_shown(time, by) for time in dict.fromkeys((times[0], times[-1]))]
    return MetricChart(metric, places[times[-1]] + 1, lines, [high, (high + low) / 2, low], ends)
