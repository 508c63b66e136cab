"""Serves the aliases and their history on a model's admin page."""

from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils import timezone

from batchline.core.errors import BadRequest, BatchlineError
from registry.admin.forms import PageForm
from registry.admin.pages import RECENT, page, render, url_of, who
from registry.models import AliasMove, ModelVersion, RegisteredModel
from registry.releases import aliases, history
from registry.releases.compatibility import breaking_changes
from registry.versions.pools import why_unserved


class MoveForm(PageForm):
    """Reads a request to move an alias or roll it back."""

    alias = forms.CharField()
    version = forms.IntegerField(min_value=1, max_value=999_999_999, required=False)
    expected = forms.IntegerField(required=False)


class TimeForm(PageForm):
    """Asks for the time at which to show a model's aliases."""

    at = forms.DateTimeField(widget=forms.DateTimeInput({"type": "datetime-local", "step": 1}))


def alias_panels(request: HttpRequest, model: RegisteredModel) -> dict[str, Any]:
    """Return the context for parts/aliases.html and parts/history.html."""
    aliases.expire_moves()
    open_moves = model.moves.filter(status__in=AliasMove.OPEN).order_by("pk")
    moves = list(model.moves.order_by("-pk")[:RECENT])
    return {
        "aliases": [
            (
                alias,
                aliases.rollback_target(model, alias.name),
                aliases.rollback_needs_approval(alias),
            )
            for alias in model.aliases.select_related("version").order_by("name")
        ],
        "pending": [(move, why_unserved(move.pool)) for move in open_moves],
        "failed": next(
            (move for move in moves[:1] if move.status == AliasMove.Status.FAILED), None
        ),
        "ready": ModelVersion.ready_numbers(model),
        "moves": moves,
    }


@page(
    "registry/registeredmodel/<int:pk>/move/",
    "registry_registeredmodel_move",
    "registry.change_alias",
)
def move_view(request: HttpRequest, pk: int) -> HttpResponse:
    """Request a move or a rollback, or redirect to the promotion screen if the move needs it."""
    model = get_object_or_404(RegisteredModel, pk=pk)
    form = MoveForm(request.POST)
    try:
        if not form.is_valid():
            raise BadRequest("give an alias and a version")
        alias, number = form.cleaned_data["alias"], form.cleaned_data["version"]
        if "rollback" in request.POST:
            expected = form.cleaned_data["expected"]
            aliases.request_rollback(model.name, alias, who(request), expected=expected)
        elif screen := _promotion_screen(model, alias, number or 0):
            return redirect(screen)
        else:
            aliases.request_move(model.name, alias, number or 0, who(request))
    except BatchlineError as error:
        messages.error(request, str(error))
    return redirect(url_of(model))


@page("registry/registeredmodel/<int:pk>/at/", "model_aliases_at", "registry.view_aliasmove")
def aliases_at_view(request: HttpRequest, pk: int) -> HttpResponse:
    model, found = get_object_or_404(RegisteredModel, pk=pk), []
    soon = timezone.now() + timedelta(seconds=1)
    form = TimeForm(request.GET or {"at": f"{soon:%Y-%m-%dT%H:%M:%S}"})
    if form.is_valid():
        try:
            found = history.aliases_at(model, form.cleaned_data["at"])
        except BatchlineError as error:
            form.refuse(error)
    template = "admin/registry/aliases_at.html"
    return render(request, template, "What was live", model=model, form=form, aliases=found)


def _promotion_screen(model: RegisteredModel, name: str, number: int) -> str | None:
    """Return the promotion screen's URL if the move needs approval or would break callers."""
    alias = model.aliases.filter(name=name).first()
    version = model.versions.filter(number=number, status=ModelVersion.Status.READY).first()
    if alias is None or version is None:
        return None
    if not (alias.protected or breaking_changes(alias.version.snapshot(), version.snapshot())):
        return None
    return reverse("admin:registry_alias_promote", args=[alias.pk], query={"version": number})
