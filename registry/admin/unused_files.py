"""Serves the admin page that lists and deletes the stored files that no version uses."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import filesizeformat

from batchline.core.errors import BatchlineError
from registry.admin.pages import digest_of, is_as_shown, page, render
from registry.artifacts.collection import DEFAULT_HOURS, collect


@page("registry/unused-files/", "unused_files", "registry.delete_modelversion")
def unused_files_view(request: HttpRequest) -> HttpResponse:
    try:
        found = collect(dry_run=True)
        if request.method == "POST":
            if is_as_shown(request, found["artifacts"]):
                messages.success(request, f"Freed {filesizeformat(collect()['size'])}.")
            return redirect(request.path)
    except BatchlineError as error:
        messages.error(request, str(error))
        return redirect("admin:index")
    context = {"found": found, "shown": digest_of(found["artifacts"]), "hours": DEFAULT_HOURS}
    template = "admin/registry/unused_files.html"
    return render(request, template, "Unused files", **context)
