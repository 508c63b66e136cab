"""Shows callbacks and webhooks in the admin, with their attempts and their signing secret."""

from typing import Any

from django.contrib import admin, messages
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern

from batchline.core.errors import BatchlineError
from registry import deliveries
from registry.admin.pages import Pages, badge, moment, one_line, page, render, url_of
from registry.deliveries import signing
from registry.models.delivery import Delivery


@admin.register(Delivery)
class DeliveryPages(Pages[Delivery]):
    """Lists deliveries, shows each one's attempts, and sends one again."""

    list_title = "Deliveries"
    list_display = ["subject", "event", "state", "to", "attempted", "created"]
    list_filter = ["status"]
    ordering = ["-pk"]
    search_fields = ["subject", "url", "uid"]

    def get_urls(self) -> list[URLPattern]:
        return [self.route("retry", self.retry_view), *super().get_urls()]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Delivery]:
        return super().get_queryset(request).annotate(attempted=Count("attempts"))

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        delivery = self.find(request, object_id, self.has_view_or_change_permission(request))
        return self.render(request, "delivery", str(delivery), delivery=delivery)

    def retry_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        delivery = self.find(request, object_id, self.has_change_permission(request))
        if request.method == "POST":
            try:
                deliveries.send_again(delivery)
            except BatchlineError as error:
                messages.error(request, str(error))
            else:
                self.log_change(request, delivery, "Sent again.")
        return redirect(url_of(delivery))

    @admin.display(description="status", ordering="status")
    def state(self, delivery: Delivery) -> str:
        return badge(delivery.status)

    def to(self, delivery: Delivery) -> str:
        return one_line(delivery.url)

    @admin.display(description="attempts")
    def attempted(self, delivery: Any) -> int:
        return int(delivery.attempted)

    @admin.display(ordering="pk")
    def created(self, delivery: Delivery) -> str:
        return moment(delivery.created_at)


@page("signing-secret/", "signing_secret", "registry.change_delivery")
def secret_view(request: HttpRequest) -> HttpResponse:
    context: dict[str, Any] = {"opts": Delivery._meta, "secret": signing.secret()}
    return render(request, "admin/registry/signing_secret.html", "Signing secret", **context)
