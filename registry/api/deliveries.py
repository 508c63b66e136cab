"""/api/v1/deliveries"""

from typing import TypedDict

from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import NotFound
from registry import deliveries
from registry.api.base import InstallationView
from registry.api.contract import Page, declare
from registry.deliveries import signing
from registry.models import delivery as tables
from registry.models.fields import storable
from registry.queries.describe import Time

_FILTERS = ("status", "event", "subject")


class AttemptData(TypedDict):
    started_at: Time
    milliseconds: int
    status: int | None
    error: str | None


class DeliveryData(TypedDict):
    id: str
    url: str
    event: str
    subject: str
    body: str
    status: str
    created_at: Time
    next_attempt_at: Time | None
    attempts: list[AttemptData]


class SecretData(TypedDict):
    secret: str


class Deliveries(InstallationView):
    @declare(Page[DeliveryData], query=dict.fromkeys(_FILTERS, str))
    def get(self, request: Request) -> Response:
        """List the callbacks and webhooks of the last week, newest first."""
        wanted = {
            name: storable(request.query_params[name])
            for name in _FILTERS
            if name in request.query_params
        }
        rows = tables.Delivery.objects.filter(**wanted).prefetch_related("attempts")
        return self.page(rows.order_by("-pk"), _describe)


class Delivery(InstallationView):
    @declare(DeliveryData)
    def get(self, request: Request, id: str) -> Response:
        """Show a delivery and its attempts."""
        return Response(_describe(_find(id)))


class Retry(InstallationView):
    @declare({202: DeliveryData})
    def post(self, request: Request, id: str) -> Response:
        """Send a delivery that has ended again."""
        delivery = _find(id)
        deliveries.send_again(delivery)
        return Response(_describe(delivery), 202)


class Secret(InstallationView):
    @declare(SecretData)
    def get(self, request: Request) -> Response:
        """Show the secret with which receivers check signatures."""
        return Response({"secret": signing.secret()}, headers={"Cache-Control": "no-store"})


def _find(uid: str) -> tables.Delivery:
    delivery = tables.Delivery.objects.filter(uid=storable(uid)).first()
    if delivery is None:
        raise NotFound(f"no such delivery; one is kept for {deliveries.KEPT.days} days")
    return delivery


def _describe(delivery: tables.Delivery) -> DeliveryData:
    pending = delivery.status == tables.Delivery.Status.PENDING
    return {
        "id": delivery.uid,
        "url": delivery.url,
        "event": delivery.event,
        "subject": delivery.subject,
        "body": delivery.body,
        "status": delivery.status,
        "created_at": delivery.created_at.isoformat(),
        "next_attempt_at": delivery.due_at.isoformat() if pending else None,
        "attempts": [
            {
                "started_at": attempt.started_at.isoformat(),
                "milliseconds": attempt.milliseconds,
                "status": attempt.status,
                "error": attempt.error or None,
            }
            for attempt in delivery.attempts.all()
        ],
    }
