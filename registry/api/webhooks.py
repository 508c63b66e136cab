"""Serves /api/v1/webhooks."""

from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.base import InstallationViewSet
from registry.api.fields import NamesField, TextField
from registry.api.keys import RotationSerializer
from registry.api.serializers import StrictSerializer
from registry.deliveries import webhooks
from registry.models import Webhook
from registry.queries.describe import (
    NewWebhookData,
    WebhookData,
    describe_new_webhook,
    describe_webhook,
)

_NO_STORE = {"Cache-Control": "no-store"}


class NewWebhookSerializer(StrictSerializer):
    """A request to add a webhook. With no `models`, it gets the events of all."""

    name = TextField()
    url = TextField()
    models = NamesField(default=list)


@extend_schema(tags=["Webhooks"])
class WebhookViewSet(InstallationViewSet):
    """Lists, adds, rotates and removes webhooks."""

    lookup_field = "name"

    @extend_schema(responses=WebhookData)
    def list(self, request: Request) -> Response:
        """List the webhooks."""
        return self.page(Webhook.objects.prefetch_related("old_secrets"), describe_webhook)

    @extend_schema(request=NewWebhookSerializer, responses={201: NewWebhookData})
    def create(self, request: Request) -> Response:
        """Add a webhook, which posts aliases' events to a URL. Only this reply has its secret."""
        body = self.validated_body(NewWebhookSerializer)
        webhook = webhooks.add_webhook(body["name"], body["url"], body["models"], self.who)
        return Response(describe_new_webhook(webhook), 201, headers=_NO_STORE)

    @extend_schema(request=RotationSerializer, responses=NewWebhookData)
    @action(detail=True, methods=["post"])
    def rotate(self, request: Request, name: str) -> Response:
        """Give a webhook a new secret, which only this reply has. The old one signs for a while."""
        body = self.validated_body(RotationSerializer, optional=True)
        webhook = webhooks.rotate_webhook(name, body["grace_hours"])
        return Response(describe_new_webhook(webhook), headers=_NO_STORE)

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, name: str) -> Response:
        """Remove a webhook."""
        webhooks.find_webhook(name).delete()
        return Response(status=204)
