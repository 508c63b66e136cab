"""Defines the admin site. INSTALLED_APPS names its config in place of django.contrib.admin."""

from functools import partial
from typing import Any

from django.conf import settings
from django.contrib import admin
from django.contrib.admin import apps
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, URLResolver, reverse

VIEW_MODELS = "registry.view_registeredmodel"
_SSO_LOGIN = "admin/registry/login.html"
_APPS = {"registry": 0, "inference": 1}
_ORDER = [
    "RegisteredModel",
    "ModelVersion",
    "Alias",
    "AliasMove",
    "ArchivedMove",
    "ApiKey",
    "Webhook",
    "Delivery",
]
# The pages that belong to no ModelAdmin. `registry.admin.pages.page` adds to this list.
PAGES: list[URLPattern] = []


class Site(admin.AdminSite):
    """The admin site, with batchline's extra pages, guarded forms, log-in limits and menus."""

    def get_urls(self) -> list[URLPattern | URLResolver]:
        return [*PAGES, *super().get_urls()]

    def admin_view(self, view: Any, cacheable: bool = False) -> Any:
        from registry.admin.form_posts import for_script, once

        return super().admin_view(once(for_script(view)), cacheable)

    def login(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        # This module is imported before any model can be.
        from registry.auth.logins import LoginForm, limit_attempts
        from registry.auth.sso.views import start

        if settings.BATCHLINE_OIDC_ISSUER and "sso" in request.POST:
            return start(request)
        self.login_form = LoginForm
        self.login_template = _SSO_LOGIN if settings.BATCHLINE_OIDC_ISSUER else None
        extra_context = {"passwords": settings.BATCHLINE_PASSWORDS, **(extra_context or {})}
        return limit_attempts(request, partial(super().login, extra_context=extra_context))

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """Return the menu with models first and users last, instead of in alphabetical order."""
        rank = {name: index for index, name in enumerate(_ORDER)}
        listed = super().get_app_list(request, app_label)
        for app in listed:
            if app["app_label"] == "auth":
                app["name"] = "People"
            app["models"].sort(key=lambda page: rank.get(page["object_name"], len(rank)))
        if app_label in (None, "inference") and request.user.has_perm(VIEW_MODELS):
            _add_page(listed, "failures", "Failed items", "Failure")
            _add_page(listed, "usage", "Usage", "Usage")
        return sorted(listed, key=lambda app: _APPS.get(app["app_label"], len(_APPS)))


def _add_page(listed: list[Any], page: str, title: str, object_name: str) -> None:
    url = reverse(f"admin:{page}")
    app = next((app for app in listed if app["app_label"] == "inference"), None)
    if app is None:
        app = {"name": "Inference", "app_label": "inference", "app_url": url, "models": []}
        listed.append(app)
    entry = {"name": title, "object_name": object_name, "admin_url": url, "view_only": True}
    app["models"].append(entry)


class AdminConfig(apps.SimpleAdminConfig):
    """The app config that makes `Site` Django's default admin site."""

    default_site = "registry.admin_site.Site"
