"""The aliases and their history on a model's page."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from batchline.core.errors import BadRequest, BatchlineError
from registry import aliases
from registry.admin.forms import PageForm
from registry.admin.pages import RECENT, page, url_of, who
from registry.models import AliasMove, ModelVersion, RegisteredModel
from registry.pools import why_unserved


class MoveForm(PageForm):
    alias = forms.CharField()
    version = forms.IntegerField(min_value=1, max_value=999_999_999, required=False)


def alias_panels(request: HttpRequest, model: RegisteredModel) -> dict[str, Any]:
    """What parts/aliases.html and parts/history.html show."""
    aliases.expire_moves()
    ready = model.versions.filter(status=ModelVersion.Status.READY).order_by("-number")
    pending = model.moves.filter(status=AliasMove.Status.PENDING)
    return {
        "aliases": [(a, aliases.rollback_target(model, a.name)) for a in model.aliases.all()],
        "pending": [(move, why_unserved(move.pool)) for move in pending],
        "ready": list(ready.values_list("number", flat=True)),
        "moves": model.moves.order_by("-pk")[:RECENT],
    }


@page(
    "registry/registeredmodel/<int:pk>/move/",
    "registry_registeredmodel_move",
    "registry.change_alias",
)
def move_view(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    form = MoveForm(request.POST)
    try:
        if not form.is_valid():
            raise BadRequest("give an alias and a version")
        alias, number = form.cleaned_data["alias"], form.cleaned_data["version"]
        if "rollback" in request.POST:
            aliases.request_rollback(model.name, alias, who(request))
        else:
            aliases.request_move(model.name, alias, number or 0, who(request))
    except BatchlineError as error:
        messages.error(request, str(error))
    return redirect(url_of(model))
