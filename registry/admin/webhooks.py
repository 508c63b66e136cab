"""Serves the admin's pages for webhooks."""

from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, reverse
from django.utils.html import format_html

from batchline.core.errors import BatchlineError
from registry.admin.forms import ModelNamesField, ModelNamesForm, RotationForm
from registry.admin.pages import Pages, moment, one_line, require, who
from registry.deliveries import webhooks
from registry.models import Webhook

_LIST = "admin:registry_webhook_changelist"


class WebhookForm(ModelNamesForm):
    """Asks for a new webhook's name, URL and models."""

    name = forms.CharField(widget=forms.TextInput({"autofocus": True, "autocomplete": "off"}))
    url = forms.CharField(label="URL", help_text="BATCHLINE_CALLBACK_URLS must allow it.")
    models = ModelNamesField(
        required=False,
        widget=forms.TextInput({"placeholder": "all models"}),
        help_text="The models whose moves it hears of, with commas between them.",
    )


@admin.register(Webhook)
class WebhookPages(Pages[Webhook]):
    """Lists, adds, rotates and removes webhooks."""

    list_title = "Webhooks"
    list_display = ["name", "address", "models", "created_by", "created", "signed", "remove"]
    list_display_links = None
    search_fields = ["name", "url"]

    def get_urls(self) -> list[URLPattern]:
        return [self.route("rotate", self.rotate_view), *super().get_urls()]

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_view_permission(request))
        return redirect(_LIST)

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_add_permission(request))
        form = WebhookForm(request.POST if request.method == "POST" else None)
        if form.is_valid():
            try:
                webhook = webhooks.add_webhook(**form.cleaned_data, created_by=who(request))
            except BatchlineError as error:
                form.refuse(error)
            else:
                self.log_addition(request, webhook, "Created.")
                return self._show_secret(request, webhook)
        return self.render(request, "webhook_add", "Add a webhook", form=form)

    def rotate_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        webhook = self.find(request, object_id, self.has_change_permission(request))
        form = RotationForm(request.POST if request.method == "POST" else None)
        if form.is_valid():
            try:
                webhook = webhooks.rotate_webhook(webhook.name, **form.cleaned_data)
            except BatchlineError as error:
                form.refuse(error)
            else:
                self.log_change(request, webhook, "Rotated.")
                return self._show_secret(request, webhook)
        return self.render(request, "webhook_rotate", f"Rotate the secret of {webhook}?", form=form)

    def _show_secret(self, request: HttpRequest, webhook: Webhook) -> HttpResponse:
        # No redirect: a secret is shown only in reply to the post that made it.
        return self.render(request, "webhook_secret", f"Webhook {webhook}", secret=webhook.secret)

    def consequences_of_deleting(self, row: Webhook) -> list[str]:
        return [f"{row.url} is no longer told when an alias changes or awaits approval."]

    @admin.display(description="URL")
    def address(self, webhook: Webhook) -> str:
        return one_line(webhook.url)

    def models(self, webhook: Webhook) -> str:
        return ", ".join(webhook.model_names) or "all"

    def created(self, webhook: Webhook) -> str:
        return moment(webhook.created_at)

    @admin.display(description="secret")
    def signed(self, webhook: Webhook) -> str:
        url = reverse("admin:registry_webhook_rotate", args=[webhook.pk])
        whose = "its own" if webhook.own_secret else "shared"
        return format_html('{} <a href="{}">Rotate…</a>', whose, url)

    @admin.display(description="")
    def remove(self, webhook: Webhook) -> str:
        url = reverse("admin:registry_webhook_delete", args=[webhook.pk])
        return format_html('<a class="danger" href="{}">Remove</a>', url)
