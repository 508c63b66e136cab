"""Defines the addresses that subscribe to the events of aliases."""

from django.db import models
from django.utils import timezone

from registry.models.fields import validate_name


class Webhook(models.Model):
    """An address that is told what happens to aliases."""

    announces_changes = False

    name = models.CharField(max_length=63, unique=True, validators=[validate_name])
    url = models.CharField("URL", max_length=2000)
    # Empty for all. Names, as a key has.
    model_names = models.JSONField(default=list, blank=True)
    # As `whsec_…`. Without `own_secret`, a copy of the installation's secrets, with spaces between
    # them, which is empty until `keep_shared_secrets` has run.
    secret = models.TextField(blank=True, db_default="", editable=False)
    own_secret = models.BooleanField(default=False, db_default=False, editable=False)
    created_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        default_permissions = ("view", "add", "change", "delete")
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def valid_old_secrets(self) -> list["OldWebhookSecret"]:
        return [old for old in self.old_secrets.all() if old.valid_until > timezone.now()]


class OldWebhookSecret(models.Model):
    """A secret that a rotation replaced, and that goes on signing for a while."""

    announces_changes = False

    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="old_secrets")
    secret = models.TextField(blank=True)
    valid_until = models.DateTimeField()

    class Meta:
        default_permissions = ()
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"an old secret of {self.webhook}"
