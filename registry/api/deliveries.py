"""Serves /api/v1/deliveries: the callbacks and webhooks that were sent, or are still to be."""

from typing import Any, TypedDict

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import NotFound
from registry import deliveries
from registry.api.base import InstallationViewSet
from registry.api.fields import TextField
from registry.deliveries import signing
from registry.models.delivery import Delivery
from registry.models.fields import storable
from registry.queries.describe import Time


class AttemptData(TypedDict):
    """One attempt to send a delivery. `status` is the receiver's HTTP status, if it answered."""

    started_at: Time
    milliseconds: int
    status: int | None
    error: str | None


class DeliveryData(TypedDict):
    """A callback or a webhook's message, with the attempts to send it."""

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
    """The installation's secret, with which callbacks are signed."""

    secret: str


class DeliveryQuerySerializer(serializers.Serializer[Any]):
    """A query that keeps only the deliveries with these exact values."""

    status = TextField(required=False)
    event = TextField(required=False)
    subject = TextField(required=False)


@extend_schema(tags=["Deliveries"])
class DeliveryViewSet(InstallationViewSet):
    """Shows deliveries, sends them again, and gives their signing secret."""

    lookup_field = "id"

    @extend_schema(parameters=[DeliveryQuerySerializer], responses=DeliveryData)
    def list(self, request: Request) -> Response:
        """List the callbacks and webhooks of the last week, newest first."""
        query = self.validated_query(DeliveryQuerySerializer)
        rows = Delivery.objects.filter(**{name: storable(text) for name, text in query.items()})
        return self.page(rows.prefetch_related("attempts").order_by("-pk"), _describe)

    @extend_schema(responses=DeliveryData)
    def retrieve(self, request: Request, id: str) -> Response:
        """Show a delivery and its attempts."""
        return Response(_describe(_find(id)))

    @extend_schema(request=None, responses={202: DeliveryData})
    @action(detail=True, methods=["post"])
    def retry(self, request: Request, id: str) -> Response:
        """Send a finished delivery again."""
        delivery = _find(id)
        deliveries.send_again(delivery)
        return Response(_describe(delivery), 202)

    @extend_schema(responses=SecretData)
    @action(detail=False)
    def secret(self, request: Request) -> Response:
        """Show the secret that signs callbacks, and webhooks that have none of their own."""
        return Response({"secret": signing.secret()}, headers={"Cache-Control": "no-store"})


def _find(uid: str) -> Delivery:
    delivery = Delivery.objects.filter(uid=storable(uid)).first()
    if delivery is None:
        raise NotFound(f"no such delivery; one is kept for {deliveries.KEPT.days} days")
    return delivery


def _describe(delivery: Delivery) -> DeliveryData:
    pending = delivery.status == Delivery.Status.PENDING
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
