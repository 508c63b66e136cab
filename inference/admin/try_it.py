"""Serves the Try it page, which runs one item and can save it as an example."""

from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.core.handlers.asgi import ASGIRequest
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from batchline.core.config.version_config import Example
from batchline.core.errors import BatchlineError, NotFound
from batchline.core.names import LIVE, parse_ref
from batchline.path_prefix import prefixed
from registry.admin.pages import page, render, url_of, who
from registry.models import Alias, ModelVersion, RegisteredModel
from registry.models.fields import storable
from registry.teams.reach import reach_of
from registry.versions.resolve import find_version

# Workers and commands load the admin too. The views import the serving code only when called, so
# that those processes do not load it.

_MAY_SAVE = "registry.change_modelversion"
_RECENT_VERSIONS = 8


@page("try/<str:ref>/", "try", "registry.view_modelversion")
def try_page(request: HttpRequest, ref: str) -> HttpResponse:
    from inference.sample_requests import samples_of
    from inference.try_it.form import FormItem, TryForm
    from inference.try_it.snippets import snippets
    from inference.try_it.tasks import task_form

    if "@" not in ref and not Alias.objects.filter(model__name=storable(ref), name=LIVE).exists():
        return _without_live(request, ref)
    version = _find(ref)
    if version.status != ModelVersion.Status.READY:
        messages.warning(request, f"{version} cannot be tried: its status is {version.status}.")
        return redirect(url_of(version))
    samples = samples_of(version.snapshot(), reach_of(request.user).may_use)
    signature = version.inspection.caller_signature
    own = task_form(signature)
    chosen = request.GET.get("example", "" if own.task else "1")
    number, example = _example(samples, chosen)
    sample = example or next(iter(samples), None)
    form = (TryForm if chosen else own)(signature, example, hint=sample)
    item = sample and FormItem(sample.inputs, sample.parameters)
    return render(
        request,
        "admin/inference/try/page.html",
        "Try it",
        ref=ref,
        version=version,
        model=version.model,
        tab="try",
        targets=_targets(version),
        form=form,
        task=own.task,
        example=number,
        examples=range(1, len(samples) + 1),
        made_up=not version.config.examples,
        snippets=item and snippets(_server(request), ref, form.signature, item),
    )


@page("try/<str:ref>/run/", "try_run", "registry.view_modelversion")
@require_POST
def try_run(request: HttpRequest, ref: str) -> Any:
    from inference.http.django_bridge import from_loop
    from inference.sample_requests import samples_of
    from inference.serving.streaming import kept_alive
    from inference.try_it.events import TryRun
    from inference.try_it.form import TryForm
    from inference.try_it.run import logged_in
    from inference.try_it.tasks import task_form

    # The form's fields are those of the version that the page was made for.
    version = _find(request.POST.get("version", ref))
    may_use = reach_of(request.user).may_use
    if not may_use(version.model.name):
        raise Http404
    _, example = _example(samples_of(version.snapshot(), may_use), request.POST.get("example", ""))
    signature = version.inspection.caller_signature
    kind = task_form(signature) if request.POST.get("task") else TryForm
    form = kind(signature, example, request.POST, request.FILES)
    may_save = request.user.has_perm(_MAY_SAVE)
    streamed = version.inspection.rolling
    tried = TryRun(logged_in(request.user), _server(request), ref, form, may_save, streamed)
    events = kept_alive(tried.events(), b" ")
    return StreamingHttpResponse(
        events if isinstance(request, ASGIRequest) else from_loop(events),
        content_type="application/x-ndjson",
        headers={"X-Accel-Buffering": "no"},
    )


@page("try/<str:ref>/row/", "try_row", "registry.view_modelversion")
@require_POST
def try_row(request: HttpRequest, ref: str) -> HttpResponse:
    """Reply with the text of each field that a pasted row fills, or with what is wrong with it."""
    from inference.try_it.form import TryForm

    form = TryForm(_find(ref).inspection.caller_signature, None)
    try:
        return JsonResponse({"fields": form.from_row(request.POST.get("row", ""))})
    except BatchlineError as error:
        return JsonResponse({"problem": f"Nothing was filled in: {error.message}."})


@page("try/<str:ref>/waiting/", "try_waiting", "registry.view_modelversion")
def try_waiting(request: HttpRequest, ref: str) -> HttpResponse:
    from inference.try_it.waiting import why_waiting

    return JsonResponse({"why": why_waiting(_find(ref).snapshot())})


@page("try/<str:ref>/save/", "try_save", _MAY_SAVE)
@require_POST
def try_save(request: HttpRequest, ref: str) -> HttpResponse:
    from inference.try_it.run import save_example

    _find(ref)
    text, with_outputs = request.POST.get("example", ""), "outputs" in request.POST
    address = reverse("admin:try", args=[ref])
    try:
        number = save_example(parse_ref(ref), text, with_outputs, who(request))
    except BatchlineError as error:
        messages.error(request, f"The example was not saved: {error}")
        return redirect(address)
    messages.success(request, f"Saved as example {number} of {ref}.")
    return redirect(f"{address}?example={number}")


def _without_live(request: HttpRequest, name: str) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, name=storable(name))
    if newest := ModelVersion.ready_numbers(model)[:1]:
        return redirect("admin:try", f"{model}@{newest[0]}")
    messages.warning(request, f"{model} has no ready version to try.")
    return redirect(url_of(model))


def _targets(version: ModelVersion) -> list[tuple[str, object]]:
    """Return the references to choose from, with labels: the aliases, then the newest versions."""
    model = version.model
    aliases = sorted(model.aliases.values_list("name", flat=True), key=lambda a: (a != LIVE, a))
    recent = ModelVersion.ready_numbers(model)[:_RECENT_VERSIONS]
    numbers = sorted({version.number, *recent}, reverse=True)
    return [(model.name if to == LIVE else f"{model}@{to}", to) for to in [*aliases, *numbers]]


def _find(ref: str) -> ModelVersion:
    try:
        return find_version(parse_ref(ref))
    except NotFound as error:
        raise Http404(str(error)) from None


def _example(samples: Sequence[Example], number: str) -> tuple[int, Example | None]:
    """Return the number and the example that `number` names, from 1, or else (0, None)."""
    for found, example in enumerate(samples, 1):
        if str(found) == number:
            return found, example
    return 0, None


def _server(request: HttpRequest) -> str:
    return request.build_absolute_uri(prefixed("/")).rstrip("/")
