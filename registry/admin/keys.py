"""Serves the admin's pages for API keys."""

from typing import Any

from django.contrib import admin, messages
from django.db.models import F, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern

from batchline.core.errors import BatchlineError
from registry.admin.forms import KeyForm, KeyLimitsForm, RotationForm
from registry.admin.pages import Pages, badge, moment, require, url_of, who
from registry.admin.team_fields import with_key_team
from registry.auth import keys
from registry.auth.people import permissions_of
from registry.models import ApiKey, Team
from registry.teams.reach import reach_of


@admin.register(ApiKey)
class KeyPages(Pages[ApiKey]):
    """Lists, creates, limits, rotates and revokes API keys."""

    is_divided = True
    list_title = "API keys"
    list_display = ["name", "state", "begins", "scope", "models", "limit", "expires", "last_used"]
    list_filter = ["scope"]
    list_select_related = ["team"]
    ordering = [F("revoked_at").desc(nulls_first=True), "name"]
    search_fields = ["name", "prefix", "owner"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[ApiKey]:
        return reach_of(request.user).filter_keys(super().get_queryset(request))

    def get_list_display(self, request: HttpRequest) -> Any:
        return [*self.list_display, *["team_name"] * Team.objects.exists()]

    def get_urls(self) -> list[URLPattern]:
        own = self.route("rotate", self.rotate_view), self.route("revoke", self.revoke_view)
        return [*own, *super().get_urls()]

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_add_permission(request))
        post = request.POST if request.method == "POST" else None
        form = KeyForm(post, reach=reach_of(request.user))
        if not request.user.has_perm("registry.trust_code"):
            del form.fields["may_trust_code"]
        if not request.user.has_perm("registry.approve_aliasmove"):
            del form.fields["may_approve"]
        if not request.user.has_perm("inference.read_log"):
            del form.fields["may_read_log"]
        if form.is_valid():
            try:
                key, token = keys.create_key(**with_key_team(form.cleaned_data), owner=who(request))
            except BatchlineError as error:
                form.refuse(error)
            else:
                self.log_addition(request, key, "Created.")
                # No redirect: the secret is shown only in reply to the post that made it.
                return self.render(request, "key_created", f"API key {key}", key=key, token=token)
        return self.render(request, "key_add", "Create an API key", form=form)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        key = self.find(request, object_id, self.has_view_or_change_permission(request))
        editable = self.has_change_permission(request) and not key.revoked_at
        # A key expires when its owner loses one of its rights, and they must not bring it back.
        editable = editable and (key.status == "active" or _has_rights_of(request, key))
        limits = {"models": key.model_names, "rate": key.rate, "expires_at": key.expires_at}
        post = request.POST if request.method == "POST" else None
        form = KeyLimitsForm(post, initial=limits, reach=reach_of(request.user), key=key)
        require(editable or not form.is_bound)
        if form.is_valid():
            try:
                keys.edit_key(key, with_key_team(form.changes))
            except BatchlineError as error:
                form.refuse(error)
                key.refresh_from_db()
            else:
                self.log_change(request, key, "Changed its limits.")
                messages.success(request, f"Saved the limits of {key}.")
                return redirect(url_of(key))
        return self.render(request, "key", f"API key {key}", key=key, form=editable and form)

    def rotate_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        # Whoever rotates a key holds it afterwards, so they must be allowed to make one like it.
        allowed = self.has_change_permission(request) and self.has_add_permission(request)
        key = self.find(request, object_id, allowed)
        require(_has_rights_of(request, key))
        form = RotationForm(request.POST if request.method == "POST" else None)
        if form.is_valid():
            try:
                keys.check_may_hold(key, who(request))
                key, token = keys.rotate_key(key, **form.cleaned_data)
            except BatchlineError as error:
                form.refuse(error)
            else:
                self.log_change(request, key, "Rotated.")
                return self.render(request, "key_created", f"API key {key}", key=key, token=token)
        return self.render(request, "key_rotate", f"Rotate the key {key}?", key=key, form=form)

    def revoke_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        key = self.find(request, object_id, self.has_change_permission(request))
        if key.revoked_at:
            return redirect(url_of(key))
        if request.method != "POST":
            return self.render(request, "key_revoke", f"Revoke the key {key}?", key=key)
        key.revoke()
        self.log_change(request, key, "Revoked.")
        messages.success(request, f"Revoked {key}.")
        return redirect("admin:registry_apikey_changelist")

    @admin.display(description="status")
    def state(self, key: ApiKey) -> str:
        return badge(key.status)

    @admin.display(description="key")
    def begins(self, key: ApiKey) -> str:
        return f"bl_{key.prefix}_…"

    @admin.display(description="team", ordering="team__name", empty_value="")
    def team_name(self, key: ApiKey) -> str:
        return key.team.name if key.team else "all" * key.all_teams

    def models(self, key: ApiKey) -> str:
        return ", ".join(key.model_names) or "all"

    @admin.display(description="rate", ordering="rate")
    def limit(self, key: ApiKey) -> str:
        return f"{key.rate:,}/s" if key.rate else "any"

    @admin.display(ordering="expires_at")
    def expires(self, key: ApiKey) -> str:
        return moment(key.expires_at) or "never"

    @admin.display(ordering="last_used_at")
    def last_used(self, key: ApiKey) -> str:
        return moment(key.last_used_at) or "never"


def _has_rights_of(request: HttpRequest, key: ApiKey) -> bool:
    return request.user.has_perms(permissions_of(key))
