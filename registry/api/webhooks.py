"""Serves /api/v1/webhooks."""

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.base import InstallationViewSet
from registry.api.fields import NamesField, TextField
from registry.api.serializers import StrictSerializer
from registry.deliveries import webhooks
from registry.models import Webhook
from registry.queries.describe import WebhookData, describe_webhook


class NewWebhookSerializer(StrictSerializer):
    """A request to add a webhook. With no `models`, it gets the events of all."""

    name = TextField()
    url = TextField()
    models = NamesField(default=list)


@extend_schema(tags=["Webhooks"])
class WebhookViewSet(InstallationViewSet):
    """Lists, adds and removes webhooks."""

    lookup_field = "name"

    @extend_schema(responses=WebhookData)
    def list(self, request: Request) -> Response:
        """List the webhooks."""
        return self.page(Webhook.objects.all(), describe_webhook)

    @extend_schema(request=NewWebhookSerializer, responses={201: WebhookData})
    def create(self, request: Request) -> Response:
        """Add a webhook, which posts the events of aliases to a URL."""
        body = self.validated_body(NewWebhookSerializer)
        webhook = webhooks.add_webhook(body["name"], body["url"], body["models"], self.who)
        return Response(describe_webhook(webhook), 201)

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, name: str) -> Response:
        """Remove a webhook."""
        webhooks.find_webhook(name).delete()
        return Response(status=204)
