"""Serves a model's Compare page, and the forms that start and stop a canary or a shadow."""

from functools import partial
from typing import Any

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from msgspec.structs import asdict

from batchline.core.errors import BatchlineError
from batchline.core.names import LIVE
from batchline.core.releases.policies import POLICIES
from registry.admin.confirmation import Consequences, confirm
from registry.admin.forms import EditForm, PageForm
from registry.admin.model_aliases import confirm_action
from registry.admin.pages import page, render, who
from registry.models import Alias, ModelVersion, RegisteredModel
from registry.releases import aliases, challengers, consequences, evidence


def _number(label: str, help_text: str, required: bool = True) -> forms.FloatField:
    widget = forms.TextInput({"class": "number", "inputmode": "decimal"})
    return forms.FloatField(label=label, help_text=help_text, required=required, widget=widget)


class _ChallengerForm(EditForm):
    version = forms.TypedChoiceField(coerce=int)

    def __init__(self, numbers: list[int], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        field: Any = self.fields["version"]
        field.choices = [(number, f"version {number}") for number in numbers]
        self.fields["reason"] = forms.CharField(required=False, help_text="For the history.")


class CanaryForm(_ChallengerForm):
    """Asks for a canary's version, its share of requests, and the limits that roll it back."""

    percent = _number("Share, %", "Of the alias's requests. Raising it keeps those it has.")
    max_error_percent = _number("Error limit, %", "It rolls back if more of its valid items fail.")
    max_p95_ms = _number(
        "Latency limit, ms",
        "It rolls back if over 5% of its requests take longer. Empty is no limit.",
        required=False,
    )
    min_requests = forms.IntegerField(
        label="Fewest requests",
        help_text="It is not judged on fewer than these.",
        widget=forms.TextInput({"class": "number", "inputmode": "numeric"}),
    )
    allow_breaking = forms.BooleanField(
        label="Allow breaking changes",
        required=False,
        help_text="Go ahead even if its signature would break some callers.",
    )


class ShadowForm(_ChallengerForm):
    """Asks for a shadow's version, its share of requests, and how long inputs are kept."""

    percent = _number("Share, %", "Of the alias's requests, to be copied.")
    keep_inputs_hours = _number(
        "Keep inputs, hours", "Of the items that differ most, for up to 168. With 0 none is kept."
    )


_FORMS = {"canary": CanaryForm, "shadow": ShadowForm}


@page("registry/registeredmodel/<int:pk>/compare/", "model_compare", "registry.view_modelversion")
def compare_view(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    aliases.expire_moves()
    rows = list(Alias.brief().filter(model=model))
    named = [row for row in rows if row.name == request.GET.get("alias", LIVE)]
    alias = next(iter(named + rows), None)
    numbers, candidate = [], None
    if alias:
        numbers = _others(alias)
        candidate = model.versions.filter(number=_chosen(request, alias, numbers)).first()
    context = {"aliases": rows, "alias": alias, "numbers": numbers, "candidate": candidate}
    return render(
        request, "admin/registry/compare.html", "Compare", model=model, tab="compare", **context
    )


@page("registry/alias/<int:pk>/set/<kind>/", "challenger_set", "registry.change_alias")
def set_view(request: HttpRequest, pk: int, kind: str) -> HttpResponse:
    """Start a canary or a shadow, or change the policy of one that runs."""
    alias = _find(pk, kind)
    numbers = _others(alias)
    number = _chosen(request, alias, numbers)
    running = alias.challengers.filter(kind=kind, version__number=number).first()
    policy = running.terms if running else asdict(POLICIES[kind]())
    initial = {name: value and f"{value:.10g}" for name, value in policy.items()}
    data = request.POST if request.method == "POST" else None
    form = _FORMS[kind](numbers, data, initial=initial | {"version": number})
    form.subject = running.version.uid if running else ""
    if form.is_bound:
        form.full_clean()
        number = form.cleaned_data.get("version", number)
    action: Any = kind
    shown = Consequences(consequences.of_action(alias.model, alias.name, action, number))
    if shown.agreed(form):
        try:
            challengers.request_challenger(
                alias.model.name, alias.name, kind, who(request), **form.cleaned_data
            )
        except BatchlineError as error:
            form.refuse(error)
        else:
            return redirect(_compare_url(alias, number))
    title = f"{'Change the' if running else 'Start a'} {kind} of {alias}"
    context = {"form": form, "model": alias.model, "alias": alias, "kind": kind, "running": running}
    return render(request, "admin/registry/challenger.html", title, consequences=shown, **context)


@page("registry/alias/<int:pk>/stop/<kind>/", "challenger_stop", "registry.change_alias")
def stop_view(request: HttpRequest, pk: int, kind: str) -> HttpResponse:
    alias = _find(pk, kind)

    def act(reason: str) -> None:
        challengers.stop_challenger(alias.model.name, alias.name, kind, who(request), reason)
        messages.success(request, f"The {kind} of {alias} has stopped.")

    action: Any = f"{kind}_end"
    title = f"Stop the {kind} of {alias}?"
    return confirm_action(request, alias, action, title, f"Stop {kind}", act)


@page("registry/alias/<int:pk>/forget/<int:number>/", "comparison_forget", "registry.change_alias")
def forget_view(request: HttpRequest, pk: int, number: int) -> HttpResponse:
    """Delete the comparison between an alias's champion and another version."""
    alias = get_object_or_404(Alias, pk=pk)
    pair = partial(evidence.find_pair, alias.model.name, str(alias.version.number), str(number))
    return confirm(
        request,
        "Delete this comparison?",
        "Delete comparison",
        consequences=lambda: consequences.of_forgetting(*pair()),
        act=lambda: evidence.forget(*pair()),
        back=_compare_url(alias, number),
        form_class=PageForm,
        danger=True,
        model=alias.model,
    )


def _find(pk: int, kind: str) -> Alias:
    if kind not in _FORMS:
        raise Http404
    return get_object_or_404(Alias.brief(), pk=pk)


def _others(alias: Alias) -> list[int]:
    """Return the version numbers that could challenge the alias's champion, newest first."""
    return [n for n in ModelVersion.ready_numbers(alias.model) if n != alias.version.number]


def _chosen(request: HttpRequest, alias: Alias, numbers: list[int]) -> int:
    """Return the version asked for, or else the shadow, the canary or the newest, or else 0."""
    asked = [number for number in numbers if str(number) == request.GET.get("version")]
    running = alias.challengers.order_by("-kind").values_list("version__number", flat=True)
    return next(iter([*asked, *running, *numbers]), 0)


def _compare_url(alias: Alias, number: int) -> str:
    query = {"alias": alias.name, "version": str(number)}
    return reverse("admin:model_compare", args=[alias.model_id], query=query)
