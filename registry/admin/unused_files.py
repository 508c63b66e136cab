"""Serves the admin page that lists and deletes the stored files that no version uses."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import filesizeformat

from batchline.core.errors import BatchlineError
from registry.admin.pages import page, render
from registry.artifacts.collection import DEFAULT_HOURS, collect


@page("registry/unused-files/", "unused_files", "registry.delete_modelversion")
def unused_files_view(request: HttpRequest) -> HttpResponse:
    try:
        found = collect(dry_run=request.method != "POST")
    except BatchlineError as error:
        messages.error(request, str(error))
        return redirect("admin:index")
    if not found["dry_run"]:
        messages.success(request, f"Freed {filesizeformat(found['size'])}.")
        return redirect(request.path)
    template = "admin/registry/unused_files.html"
    return render(request, template, "Unused files", found=found, hours=DEFAULT_HOURS)
