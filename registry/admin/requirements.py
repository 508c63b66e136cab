"""Serves the admin's pages that add and remove an alias's requirements."""

from typing import Any, get_args

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from batchline.core.errors import Conflict
from batchline.core.names import LIVE
from batchline.core.releases.requirements import Metric
from registry.admin.confirmation import ReasonForm, confirm
from registry.admin.pages import page, url_of, who
from registry.models import AliasMove, RegisteredModel, Requirement
from registry.releases import consequences, requirements


def _bound(label: str, help_text: str) -> forms.FloatField:
    widget = forms.TextInput({"class": "number", "inputmode": "decimal"})
    return forms.FloatField(label=label, help_text=help_text, required=False, widget=widget)


class RequirementForm(ReasonForm):
    """Asks for an alias, a kept data set, a metric and its bounds."""

    field_order = ["alias", "dataset", "metric", "min", "max", "max_drop", "max_failed", "reason"]

    alias = forms.CharField(initial=LIVE, help_text="It need not exist yet.")
    dataset = forms.ChoiceField(label="Data set")
    metric = forms.ChoiceField(choices=[(name, name) for name in get_args(Metric)])
    min = _bound("At least", "For accuracy, f1, roc_auc and r2, such as 0.9.")
    max = _bound("At most", "For log_loss, mae and rmse.")
    max_drop = _bound("At most this much worse", "Than the alias's version, such as 0.01.")
    max_failed = forms.IntegerField(
        label="Rows that may fail",
        required=False,
        help_text="They are left out of the metric. Empty is none.",
        widget=forms.TextInput({"class": "number", "inputmode": "numeric"}),
    )

    def __init__(self, datasets: list[str], data: Any) -> None:
        super().__init__(data)
        field: Any = self.fields["dataset"]
        field.choices = [(name, name) for name in datasets]
        del self.fields["reason"].widget.attrs["autofocus"]


@page("registry/registeredmodel/<int:pk>/require/", "requirement_add", "registry.change_alias")
def require_view(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    names = list(model.datasets.filter(kept=True).values_list("name", flat=True))

    def effects() -> list[str]:
        if not names:
            raise Conflict(f"{model} keeps no data set yet, and a requirement needs one")
        return consequences.OF_REQUIRING

    def act(**fields: Any) -> None:
        added = requirements.add(model.name, by=who(request), **fields)
        messages.success(request, f"{model}@{added.alias} now requires {added.terms.in_words()}.")

    return confirm(
        request,
        f"Require a metric of {model}'s versions",
        "Add requirement",
        consequences=effects,
        act=act,
        back=url_of(model),
        form_class=lambda data: RequirementForm(names, data),
        model=model,
    )


@page("registry/requirement/<int:pk>/remove/", "requirement_remove", "registry.change_alias")
def unrequire_view(request: HttpRequest, pk: int) -> HttpResponse:
    row = get_object_or_404(Requirement, pk=pk)

    def act(reason: str) -> str | None:
        move = requirements.request_removal(row.model.name, pk, who(request), reason)
        if move.status == AliasMove.Status.AWAITING:
            return url_of(move)
        messages.success(request, f"Removed {row}.")
        return None

    return confirm(
        request,
        f"Remove {row}?",
        "Ask for approval" if row.protected_alias else "Remove requirement",
        consequences=lambda: consequences.of_unrequiring(row),
        act=act,
        back=url_of(row.model),
        danger=True,
        model=row.model,
    )
