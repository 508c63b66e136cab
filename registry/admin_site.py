"""The admin site. INSTALLED_APPS names its config in place of django.contrib.admin."""

from typing import Any

from django.contrib import admin
from django.contrib.admin import apps
from django.http import HttpRequest
from django.urls import URLPattern, URLResolver

_ORDER = ["RegisteredModel", "ModelVersion", "Alias", "AliasMove", "ApiKey"]
# Those that belong to no ModelAdmin; see `registry.admin.pages.page`.
PAGES: list[URLPattern] = []


class Site(admin.AdminSite):
    def get_urls(self) -> list[URLPattern | URLResolver]:
        return [*PAGES, *super().get_urls()]

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """Models first and users last, where Django would go by the alphabet."""
        rank = {name: index for index, name in enumerate(_ORDER)}
        listed = super().get_app_list(request, app_label)
        for app in listed:
            app["models"].sort(key=lambda page: rank.get(page["object_name"], len(rank)))
        return sorted(listed, key=lambda app: app["app_label"] == "auth")


class AdminConfig(apps.AdminConfig):
    default_site = "registry.admin_site.Site"
