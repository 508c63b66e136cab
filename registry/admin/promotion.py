"""Serves the promotion screen, which shows the evidence for a move and requests it."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from batchline.core.errors import BatchlineError
from registry.admin.confirmation import Consequences
from registry.admin.forms import PageForm
from registry.admin.pages import page, render, require, url_of, who
from registry.admin_site import VIEW_MODELS
from registry.models import Alias, ModelVersion
from registry.releases import aliases, consequences
from registry.releases.compatibility import breaking_changes
from registry.releases.evidence import describe_challenger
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


def evidence(alias: Alias, candidate: ModelVersion) -> dict[str, Any]:
    """Return the context for parts/evidence.html."""
    examples = candidate.config.examples
    canary = alias.challengers.filter(kind="canary", version=candidate).first()
    return {
        "alias": alias,
        "candidate": candidate,
        "canary": canary and describe_challenger(canary),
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
    form = PromotionForm(request.POST if request.method == "POST" else None)
    require(not form.is_bound or request.user.has_perm("registry.change_alias"))
    shown = Consequences(consequences.of_action(model, alias.name, "move", int(asked)))
    if int(asked) != alias.version.number and shown.agreed(form):
        try:
            move = aliases.request_move(
                model.name,
                alias.name,
                int(asked),
                who(request),
                expected=alias.version.number,
                **form.cleaned_data,
            )
        except BatchlineError as error:
            form.refuse(error)
        else:
            return redirect(url_of(move))
    return render(
        request,
        "admin/registry/promote.html",
        f"Promote version {asked} to {alias.name}",
        model=model,
        ready=numbers,
        form=form,
        consequences=shown,
        **evidence(alias, model.versions.get(number=asked)),
    )
