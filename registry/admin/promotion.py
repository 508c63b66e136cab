"""Serves the promotion screen, which shows the evidence for a move and requests it.

It also has the view that protects an alias, or asks to lift its protection.
"""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from batchline.core.errors import BatchlineError
from registry.admin.forms import PageForm
from registry.admin.pages import page, render, require, url_of, who
from registry.admin_site import VIEW_MODELS
from registry.models import Alias, ModelVersion
from registry.releases import aliases, approvals
from registry.releases.compatibility import breaking_changes
from registry.releases.history import MAX_REASON
from registry.versions.pipelines import why_move_breaks
from registry.versions.pools import why_unserved


class PromotionForm(PageForm):
    """Asks for the reason for a move, and whether breaking changes are allowed."""

    reason = forms.CharField(
        required=False,
        max_length=MAX_REASON,
        widget=forms.Textarea({"rows": 2, "placeholder": "Why, for the history"}),
    )
    allow_breaking = forms.BooleanField(required=False)
    # The version that the screen showed, so that nobody promotes on stale evidence.
    expected = forms.IntegerField(widget=forms.HiddenInput)


def evidence(alias: Alias, candidate: ModelVersion) -> dict[str, Any]:
    """Return the context for parts/evidence.html."""
    examples = candidate.config.examples
    return {
        "alias": alias,
        "candidate": candidate,
        "sides": [("Now", alias.version), ("Candidate", candidate)],
        "breaking": breaking_changes(alias.version.snapshot(), candidate.snapshot()),
        "broken_pipeline": why_move_breaks(alias.model.name, alias.name, candidate.number),
        "unserved": why_unserved(candidate.pool),
        "examples": len(examples),
        "checked_examples": sum(bool(example.outputs) for example in examples),
    }


@page("registry/alias/<int:pk>/promote/", "registry_alias_promote", VIEW_MODELS)
def promote_view(request: HttpRequest, pk: int) -> HttpResponse:
    alias = get_object_or_404(Alias.objects.select_related("model", "version"), pk=pk)
    model = alias.model
    numbers = ModelVersion.ready_numbers(model)
    others = [number for number in numbers if number != alias.version.number]
    asked = request.GET.get("version", str((others or numbers)[0]))
    if asked not in map(str, numbers):
        messages.error(request, f"{model} has no ready version {asked[:20]}")
        return redirect(url_of(model))
    posted = request.POST if request.method == "POST" else None
    form = PromotionForm(posted, initial={"expected": alias.version.number})
    require(not form.is_bound or request.user.has_perm("registry.change_alias"))
    if form.is_valid():
        try:
            move = aliases.request_move(
                model.name, alias.name, int(asked), who(request), **form.cleaned_data
            )
        except BatchlineError as error:
            form.refuse(error)
            # The page now shows the alias as it is.
            form.data = form.data.copy()  # type: ignore[attr-defined]
            form.data["expected"] = alias.version.number
        else:
            return redirect(url_of(move))
    return render(
        request,
        "admin/registry/promote.html",
        f"Promote version {asked} to {alias.name}",
        model=model,
        ready=numbers,
        form=form,
        **evidence(alias, model.versions.get(number=asked)),
    )


@page("registry/alias/<int:pk>/protect/", "registry_alias_protect", "registry.change_alias")
@require_POST
def protect_view(request: HttpRequest, pk: int) -> HttpResponse:
    alias = get_object_or_404(Alias, pk=pk)
    try:
        if "unprotect" in request.POST:
            move = approvals.request_unprotect(alias.model.name, alias.name, who(request))
            return redirect(url_of(move))
        approvals.protect(alias.model.name, alias.name, who(request))
        messages.success(request, f"From now on, a second person approves each move of {alias}.")
    except BatchlineError as error:
        messages.error(request, str(error))
    return redirect(url_of(alias.model))
