"""Defines outgoing callbacks and webhook messages, and the attempts to send them."""

from django.db import models
from django.utils import timezone

from registry.models.fields import new_uid
from registry.models.webhook import Webhook

MAX_URL_LENGTH = 2000


class Delivery(models.Model):
    """One message to one URL: a callback or a webhook's event. A failed attempt is retried."""

    class Status(models.TextChoices):
        """Whether the message is still to be sent, was accepted, or was given up on."""

        PENDING = "pending"
        DONE = "done"
        FAILED = "failed"

    announces_changes = False

    uid = models.CharField(max_length=64, unique=True, default=new_uid)
    url = models.CharField("URL", max_length=MAX_URL_LENGTH)
    # The URL's scheme, host and port.
    origin = models.CharField(max_length=MAX_URL_LENGTH)
    # Null for a callback. It outlives its webhook, so that no other secret signs it afterwards.
    webhook = models.ForeignKey(
        Webhook, models.DO_NOTHING, null=True, db_constraint=False, related_name="+"
    )
    event = models.CharField(max_length=100)
    subject = models.CharField(max_length=200, db_index=True)
    body = models.TextField()
    status = models.CharField(max_length=10, choices=Status, default=Status.PENDING)
    # Attempts begun since it was made, or last sent again by hand.
    tries = models.PositiveIntegerField(default=0)
    # The next attempt; during one, the end of its lease; afterwards, when it ended.
    due_at = models.DateTimeField(default=timezone.now)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name_plural = "deliveries"
        default_permissions = ("view", "change")
        indexes = [models.Index(fields=["status", "due_at"], name="delivery_due")]

    def __str__(self) -> str:
        return f"{self.event} of {self.subject}"


class DeliveryAttempt(models.Model):
    """One attempt to send a delivery, with the receiver's answer or the error."""

    announces_changes = False

    delivery = models.ForeignKey(Delivery, models.CASCADE, related_name="attempts")
    started_at = models.DateTimeField()
    milliseconds = models.PositiveIntegerField()
    # The receiver's HTTP status; none if it gave no answer.
    status = models.PositiveSmallIntegerField(null=True)
    error = models.TextField(blank=True)

    class Meta:
        default_permissions = ()
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.error or str(self.status)
