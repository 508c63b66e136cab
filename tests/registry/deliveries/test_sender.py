"""Deliveries in this process, to a real receiver."""

import threading
import time
from base64 import b64encode
from datetime import timedelta

import pytest
from django.db import transaction
from django.urls import reverse
from django.utils import timezone
from standardwebhooks import Webhook, WebhookVerificationError

from batchline.core.errors import BadRequest, Forbidden
from registry import deliveries
from registry.deliveries import sender, signing
from registry.deliveries.sender import DeliverySender
from registry.models import Delivery, DeliveryAttempt
from tests.registry.frontends import Api
from tests.support.processes import wait_until
from tests.support.receiver import HANG_UP, Receiver

pytestmark = pytest.mark.django_db


@pytest.fixture
def receiver(settings):
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "whitenoise" not in name]
    with Receiver() as server:
        settings.BATCHLINE_CALLBACK_URLS = [f"{server.url}/hooks"]
        yield server


def send(receiver, path="a", **options):
    url = f"{receiver.url}/hooks/{path}"
    return deliveries.send(url, "job.done", {"note": "é\0<b>"}, "job 1", **options)


def deliver(*rows, by=DeliverySender()):  # noqa: B008 (one loop serves all the tests)
    """Make an attempt at each, whether due or not."""
    Delivery.objects.filter(pk__in=[row.pk for row in rows]).update(due_at=timezone.now())
    while by.deliver():
        pass
    for row in rows:
        row.refresh_from_db()


def test_a_standard_library_accepts_the_signature_and_only_with_the_secret(receiver, settings):
    delivery = send(receiver)
    deliver(delivery)
    [message] = receiver.messages
    checked = Webhook(signing.secret()).verify(message.body, message.headers)
    assert (checked["type"], checked["data"]) == ("job.done", {"note": "é\0<b>"})
    assert (delivery.status, message.headers["webhook-id"]) == ("done", delivery.uid)
    settings.SECRET_KEY = "that of another installation"
    with pytest.raises(WebhookVerificationError):
        Webhook(signing.secret()).verify(message.body, message.headers)


def test_each_of_an_operators_secrets_signs(receiver, settings):
    settings.BATCHLINE_CALLBACK_SECRETS = keys = [b"n" * 32, b"o" * 32]
    deliver(send(receiver))
    [message] = receiver.messages
    for key in keys:
        assert Webhook(f"whsec_{b64encode(key).decode()}").verify(message.body, message.headers)


def test_failures_are_retried_with_growing_pauses_and_one_id(receiver):
    receiver.answers += [500, HANG_UP, 404, (429, {"Retry-After": 100}, b"")]
    delivery = send(receiver)
    for least in 1, 2, 4, 100:
        before = timezone.now()
        deliver(delivery)
        assert before + timedelta(seconds=least) <= delivery.due_at
        assert delivery.due_at <= timezone.now() + timedelta(seconds=least * 1.2)
    deliver()
    assert len(receiver.messages) == 4
    deliver(delivery)
    assert [attempt.status for attempt in delivery.attempts.all()] == [500, None, 404, 429, 200]
    assert len({(m.headers["webhook-id"], m.body) for m in receiver.messages}) == 1


@pytest.mark.parametrize(("status", "tries"), [(410, 0), (500, sender.MAX_ATTEMPTS - 1)])
def test_it_gives_up(receiver, status, tries):
    receiver.answers.append(status)
    delivery = send(receiver)
    Delivery.objects.update(tries=tries)
    deliver(delivery)
    assert delivery.status == "failed"


def test_only_allowed_urls_are_named_or_called(receiver, settings):
    for path in "/other", "/hooksx", "/hooks/../other":
        with pytest.raises(Forbidden, match="BATCHLINE_CALLBACK_URLS"):
            deliveries.check_callback_url(receiver.url + path)
    with pytest.raises(BadRequest):
        deliveries.check_callback_url(f"{receiver.url}/hooks/{'a' * 2000}")
    delivery = send(receiver)
    settings.BATCHLINE_CALLBACK_URLS = []
    deliver(delivery)
    assert (delivery.status, receiver.messages) == ("failed", [])
    assert "BATCHLINE_CALLBACK_URLS" in delivery.attempts.get().error


def test_a_redirect_is_not_followed(receiver):
    receiver.answers.append((307, {"Location": f"{receiver.url}/hooks/b"}, b""))
    deliver(delivery := send(receiver))
    assert (delivery.status, len(receiver.messages)) == ("pending", 1)


@pytest.mark.parametrize(
    ("start", "piece", "error"),
    [
        (b"HTTP/1.1 200 OK\r\nSlow: ", b"x", "no answer within 2 s"),
        (b"HTTP/1.1 500 No\r\n\r\n", b"x" * 2**16, "x" * 300),
    ],
    ids=["dripping", "endless"],
)
def test_a_reply_is_bounded_in_time_and_size(receiver, monkeypatch, start, piece, error):
    def endless(handler):
        handler.wfile.write(start)
        while True:
            handler.wfile.write(piece)
            time.sleep(0.05)

    monkeypatch.setattr(sender, "TIMEOUT_SECONDS", 2)
    receiver.answers.append(endless)
    deliver(delivery := send(receiver))
    assert (delivery.status, delivery.attempts.first().error) == ("pending", error)


def test_a_slow_receiver_holds_up_no_other(receiver, monkeypatch):
    monkeypatch.setattr(sender, "TIMEOUT_SECONDS", 200)
    released = threading.Event()
    receiver.answers += [lambda h: (h.path.endswith("b") or released.wait(200)) and 200] * 41
    slow, quick = [send(receiver) for _ in range(40)], send(receiver, "b")
    mine = DeliverySender()
    wait_until(lambda: mine.deliver() and quick.attempts.exists())
    assert not DeliveryAttempt.objects.filter(delivery__in=slow).exists()
    released.set()
    deliver(by=mine)
    assert Delivery.objects.filter(status="done").count() == len(receiver.messages) == 41


def test_an_attempt_belongs_to_one_process_until_its_lease_ends(receiver):
    released = threading.Event()
    receiver.answers.append(lambda _: released.wait(200) and 500)
    delivery, stalled = send(receiver), DeliverySender()
    wait_until(lambda: stalled.deliver() and receiver.messages)
    deliver()
    assert len(receiver.messages) == 1
    deliver(delivery)
    released.set()
    deliver(by=stalled)
    assert Delivery.objects.get().status == "done"


def test_a_message_follows_its_transaction_and_is_made_once(receiver):
    with transaction.atomic():
        send(receiver)
        transaction.set_rollback(True)
    assert send(receiver, uid="once") == send(receiver, uid="once") == Delivery.objects.get()


def test_only_what_ended_long_ago_is_pruned(receiver):
    deliver(old := send(receiver), recent := send(receiver))
    pending = send(receiver)
    Delivery.objects.exclude(pk=recent.pk).update(due_at=timezone.now() - timedelta(days=8))
    deliveries.prune()
    assert set(Delivery.objects.all()) == {recent, pending}
    assert not DeliveryAttempt.objects.filter(delivery_id=old.pk).exists()


def test_the_api_shows_attempts_and_sends_again(receiver):
    receiver.answers.append((410, {}, b"moved away"))
    deliver(delivery := send(receiver))
    api, route = Api(), f"deliveries/{delivery.uid}"
    [shown] = api("GET", "deliveries?status=failed").json()["results"]
    assert shown == api("GET", route).json()
    assert [(a["status"], a["error"]) for a in shown["attempts"]] == [(410, "moved away")]
    assert api("GET", "deliveries?subject=other").json()["results"] == []
    assert [api("POST", f"{route}/retry").status_code for _ in range(2)] == [202, 409]
    deliver()
    assert api("GET", route).json()["status"] == "done"
    assert api("GET", "deliveries/secret").json() == {"secret": signing.secret()}
    for other in Api("limited", models=["m"]), Api("caller", scope="predict"):
        assert {other("GET", r).status_code for r in (route, "deliveries/secret")} == {403}


def test_the_admin_shows_attempts_as_text_and_sends_again(receiver, admin_client):
    receiver.answers.append((410, {}, b"<i>gone</i>"))
    deliver(delivery := send(receiver))
    page = reverse("admin:registry_delivery_change", args=[delivery.pk])
    listed = admin_client.get(reverse("admin:registry_delivery_changelist")).text
    assert page in listed
    assert reverse("admin:signing_secret") in listed
    assert "&lt;i&gt;gone" in admin_client.get(page).text
    assert signing.secret() in admin_client.get(reverse("admin:signing_secret")).text
    admin_client.post(reverse("admin:registry_delivery_retry", args=[delivery.pk]))
    assert Delivery.objects.get().status == "pending"
