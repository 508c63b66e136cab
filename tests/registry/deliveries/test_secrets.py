"""Each webhook's own secret, as a Standard Webhooks library checks it."""

import re
from base64 import b64encode
from contextlib import suppress
from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.utils import timezone
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from batchline.core.errors import BadRequest, Conflict
from registry import deliveries
from registry.deliveries import signing, webhooks
from registry.deliveries.sender import DeliverySender
from registry.models import Delivery, OldWebhookSecret, Webhook
from tests.support.receiver import Receiver

pytestmark = pytest.mark.django_db


@pytest.fixture
def receiver(settings):
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "whitenoise" not in name]
    with Receiver() as server:
        settings.BATCHLINE_CALLBACK_URLS = [server.url]
        yield server


def deliver(by=DeliverySender()):  # noqa: B008 (one loop serves all the tests)
    while by.deliver():
        pass


def verifying(message, secrets):
    """Those of `secrets` with which a receiver accepts the message."""
    accepted = []
    for secret in secrets:
        with suppress(WebhookVerificationError):
            Verifier(secret).verify(message.body, message.headers)
            accepted.append(secret)
    return accepted


def signers(receiver, *secrets):
    """Those of `secrets` that sign the next message of the only webhook."""
    webhooks.announce("m", "move.done", {}, "m@live")
    deliver()
    return verifying(receiver.messages.pop(), secrets)


def test_no_receiver_can_sign_for_another(receiver):
    own = {f"/{name}": webhooks.add_webhook(name, f"{receiver.url}/{name}").secret for name in "ab"}
    own["/callback"] = signing.secret()
    webhooks.announce("m", "move.done", {}, "m@live")
    deliveries.send(f"{receiver.url}/callback", "job.done", {}, "job 1")
    deliver()
    verified = {message.path: verifying(message, own.values()) for message in receiver.messages}
    assert verified == {path: [secret] for path, secret in own.items()}


@pytest.mark.parametrize("through", ["api", "cli", "admin"])
def test_an_old_secret_signs_until_its_grace_ends(receiver, request, through):
    front = request.getfixturevalue(through)

    def shown(page):
        return re.search(r'id="secret"[^>]*>([^<]+)', page.text)[1]

    def rotate(hours):
        if through == "api":
            return front("POST", "webhooks/a/rotate", {"grace_hours": hours}).json()["secret"]
        if through == "cli":
            return front("webhook", "rotate", "a", "--grace", hours).strip()
        return shown(front.post(f"webhook/{Webhook.objects.get().pk}/rotate", grace_hours=hours))

    if through == "api":
        first = front("POST", "webhooks", {"name": "a", "url": receiver.url}).json()["secret"]
        assert first not in front("GET", "webhooks").text
    elif through == "cli":
        first = front("webhook", "add", "a", receiver.url).strip()
        assert first not in front("webhook", "list", "--json")
    else:
        first = shown(front.post("webhook/add", name="a", url=receiver.url))
        assert first not in front.client.get("/admin/registry/webhook/").text
    second, third = rotate(1), rotate(48)
    assert signers(receiver, first, second, third) == [first, second, third]

    for old in OldWebhookSecret.objects.all():
        old.valid_until -= timedelta(hours=2)
        old.save()
    assert signers(receiver, first, second, third) == [second, third]
    fourth = rotate(0)
    assert signers(receiver, first, second, third, fourth) == [fourth]


def test_a_stored_webhook_keeps_the_secrets_that_it_had_until_it_is_rotated(
    receiver, settings, api
):
    keys = [letter * 64 for letter in (b"a", b"b", b"c")]
    *had, later = [f"whsec_{b64encode(key).decode()}" for key in keys]
    Webhook.objects.create(name="old", url=receiver.url)
    settings.BATCHLINE_CALLBACK_SECRETS = keys[:2]
    deliver(DeliverySender())
    settings.BATCHLINE_CALLBACK_SECRETS = keys[2:]
    deliver(DeliverySender())
    assert signers(receiver, *had, later) == had
    assert not api("GET", "webhooks").json()["results"][0]["own_secret"]

    rotated = api("POST", "webhooks/old/rotate", {}).json()
    own = rotated["secret"]
    assert (signers(receiver, *had, later, own), rotated["own_secret"]) == ([*had, own], True)
    OldWebhookSecret.objects.update(valid_until=timezone.now())
    assert signers(receiver, *had, later, own) == [own]


def test_a_message_from_before_the_upgrade_follows_its_webhooks_rotation(receiver):
    Webhook.objects.create(name="old", url=receiver.url)
    for event in ("move.done", "job.done"):
        deliveries.send(receiver.url, event, {}, "m")
    migration = import_module("registry.migrations.0020_identities_and_webhook_secrets")
    migration.link_deliveries(apps, None)
    secrets = [signing.secret(), webhooks.rotate_webhook("old", 0).secret]
    deliver()
    verified = {each.json()["type"]: verifying(each, secrets) for each in receiver.messages}
    assert verified == {"job.done": secrets[:1], "move.done": secrets[1:]}


def test_a_removed_webhook_gets_nothing_more(receiver):
    webhook = webhooks.add_webhook("a", receiver.url)
    webhooks.announce("m", "move.done", {}, "m@live")
    webhook.delete()
    deliver()
    delivery = Delivery.objects.get()
    assert (delivery.status, str(delivery.attempts.get())) == ("failed", "its webhook was removed")
    assert not receiver.messages


def test_a_refused_rotation_changes_nothing(receiver):
    webhooks.add_webhook("a", receiver.url)
    for _ in range(webhooks.MAX_OLD_SECRETS):
        last = webhooks.rotate_webhook("a").secret
    with pytest.raises(Conflict, match="a grace of 0"):
        webhooks.rotate_webhook("a")
    with pytest.raises(BadRequest, match="grace_hours"):
        webhooks.rotate_webhook("a", -1)
    assert signers(receiver, last) == [last]
