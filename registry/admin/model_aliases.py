"""Serves the aliases and their history on a model's admin page, and the actions on an alias."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils import timezone

from batchline.core.errors import BadRequest, BatchlineError
from registry.admin.confirmation import confirm
from registry.admin.forms import PageForm
from registry.admin.pages import RECENT, page, render, url_of, who
from registry.models import Alias, AliasMove, ModelVersion, RegisteredModel
from registry.releases import aliases, approvals, consequences, history
from registry.versions.pools import why_unserved


class MoveForm(PageForm):
    """Reads a request to point an alias at a version."""

    alias = forms.CharField()
    version = forms.IntegerField(min_value=1, max_value=999_999_999)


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
    """Make a new alias. One that exists has callers, so it moves only on the promotion screen."""
    model = get_object_or_404(RegisteredModel, pk=pk)
    form = MoveForm(request.POST)
    try:
        if not form.is_valid():
            raise BadRequest("give an alias and a version")
        name, number = form.cleaned_data["alias"], form.cleaned_data["version"]
        aliases.ready_version(model, number)
        if alias := model.aliases.filter(name=name).first():
            if "add" in request.POST:
                messages.warning(request, f"{alias} exists already. You can move it here.")
            screen = "admin:registry_alias_promote"
            return redirect(reverse(screen, args=[alias.pk], query={"version": number}))
        aliases.request_move(model.name, name, number, who(request), expected=0)
    except BatchlineError as error:
        messages.error(request, str(error))
    return redirect(url_of(model))


@page("registry/alias/<int:pk>/rollback/", "registry_alias_rollback", "registry.change_alias")
def rollback_view(request: HttpRequest, pk: int) -> HttpResponse:
    alias = get_object_or_404(Alias.brief(), pk=pk)

    def act(reason: str) -> None:
        aliases.request_rollback(
            alias.model.name, alias.name, who(request), reason=reason, expected=alias.version.number
        )

    button = "Ask for approval" if aliases.rollback_needs_approval(alias) else "Roll back"
    return confirm_action(request, alias, "rollback", f"Roll {alias} back?", button, act)


@page("registry/alias/<int:pk>/protect/", "registry_alias_protect", "registry.change_alias")
def protect_view(request: HttpRequest, pk: int) -> HttpResponse:
    alias = get_object_or_404(Alias.brief(), pk=pk)

    def act(reason: str) -> None:
        approvals.protect(alias.model.name, alias.name, who(request), reason)
        messages.success(request, f"From now on, a second person approves each move of {alias}.")

    return confirm_action(request, alias, "protect", f"Protect {alias}?", "Protect", act)


@page("registry/alias/<int:pk>/pin/", "registry_alias_pin", "registry.change_alias")
def pin_view(request: HttpRequest, pk: int) -> HttpResponse:
    alias = get_object_or_404(Alias.brief(), pk=pk)

    def act(reason: str) -> None:
        approvals.pin_steps(alias.model.name, alias.name, who(request), reason)
        messages.success(request, f"From now on, the steps of {alias} follow no alias.")

    return confirm_action(request, alias, "pin", f"Pin the steps of {alias}?", "Pin steps", act)


@page("registry/alias/<int:pk>/unprotect/", "registry_alias_unprotect", "registry.change_alias")
def unprotect_view(request: HttpRequest, pk: int) -> HttpResponse:
    alias = get_object_or_404(Alias.brief(), pk=pk)

    def act(reason: str) -> str:
        move = approvals.request_unprotect(alias.model.name, alias.name, who(request), reason)
        return url_of(move)

    title = f"Lift the protection of {alias}?"
    return confirm_action(request, alias, "unprotect", title, "Ask for approval", act)


def confirm_action(
    request: HttpRequest,
    alias: Alias,
    action: consequences.Action,
    title: str,
    button: str,
    act: Callable[..., str | None],
) -> HttpResponse:
    """Serve the confirmation page of an action on an alias. `act` gets the `reason`."""
    return confirm(
        request,
        title,
        button,
        consequences=lambda: consequences.of_action(alias.model, alias.name, action),
        act=act,
        back=url_of(alias.model),
        danger=action == "remove",
        model=alias.model,
    )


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
