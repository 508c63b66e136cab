"""Serves the admin's pages for an address that is gone, and for one that the user may not open."""

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse

from registry.teams.reach import reach_of


def is_in_admin(request: HttpRequest) -> bool:
    """Return whether a user who is logged in asks for one of the admin's addresses."""
    match = request.resolver_match
    return bool(match and match.app_name == "admin" and admin.site.has_permission(request))


def missing_page(request: HttpRequest) -> HttpResponse:
    """Say what is not there, and link to the list that it was in."""
    entries = (entry for app in admin.site.get_app_list(request) for entry in app["models"])
    for entry in entries:
        if "model" in entry and request.path.startswith(entry["admin_url"] or "?"):
            words = f"There is no such {entry['model']._meta.verbose_name}."
            back = (entry["admin_url"], entry["name"])
            break
    else:
        words, back = "There is nothing at this address.", (reverse("admin:index"), "Home")
    # The same words whether or not it exists.
    elsewhere = " or belong to another team" * (not reach_of(request.user).everything)
    words += f" It may have been deleted{elsewhere}, or the address may be mistyped."
    return _page(request, 404, "Not found", words, back)


def forbidden_page(request: HttpRequest) -> HttpResponse:
    words = "Your account may not do this. An administrator can add you to a group that may."
    return _page(request, 403, "Not allowed", words, (reverse("admin:index"), "Home"))


def _page(
    request: HttpRequest, status: int, title: str, words: str, back: tuple[str, str]
) -> HttpResponse:
    context = admin.site.each_context(request) | {"title": title, "words": words, "back": back}
    return render(request, "admin/registry/error.html", context, status=status)
