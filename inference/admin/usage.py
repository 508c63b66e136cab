"""Serves the admin page that shows use by team and by key."""

from django import forms
from django.http import HttpRequest, HttpResponse

from batchline.core.errors import BadRequest
from inference.usage.report import usage_report
from registry.admin.forms import PageForm
from registry.admin.pages import page, render
from registry.admin_site import VIEW_MODELS
from registry.teams.reach import reach_of


class DaysForm(PageForm):
    """Asks for the first and the last day of the report."""

    since = forms.DateField(required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(required=False, widget=forms.DateInput({"type": "date"}))


@page("usage/", "usage", VIEW_MODELS, filters=True)
def usage_page(request: HttpRequest) -> HttpResponse:
    form, report = DaysForm(request.GET), None
    if form.is_valid():
        try:
            report = usage_report(reach_of(request.user), **form.cleaned_data)
        except BadRequest as error:
            form.refuse(error)
    has_teams = bool(report and any(use["team"] for use in report["teams"]))
    template = "admin/inference/usage.html"
    return render(request, template, "Usage", form=form, report=report, has_teams=has_teams)
