"""/api/v1/webhooks"""

from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import Options
from registry.api.base import InstallationView, Names
from registry.api.contract import Page, declare
from registry.deliveries import webhooks
from registry.models import Webhook as WebhookRow
from registry.queries.describe import WebhookData, describe_webhook


class NewWebhook(Options, frozen=True):
    name: str
    url: str
    models: Names = ()


class Webhooks(InstallationView):
    @declare(Page[WebhookData])
    def get(self, request: Request) -> Response:
        """List the webhooks."""
        return self.page(WebhookRow.objects.all(), describe_webhook)

    @declare({201: WebhookData}, body=NewWebhook)
    def post(self, request: Request) -> Response:
        """Have what happens to aliases announced to a URL."""
        body = self.read(NewWebhook)
        webhook = webhooks.add_webhook(body.name, body.url, body.models, self.who)
        return Response(describe_webhook(webhook), 201)


class Webhook(InstallationView):
    @declare({204: None})
    def delete(self, request: Request, name: str) -> Response:
        """Remove a webhook."""
        webhooks.find_webhook(name).delete()
        return Response(status=204)
