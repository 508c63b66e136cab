"""Defines API keys, and the old secrets that stay valid for a while after a rotation."""

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.utils import timezone

from registry.models.team import Team


class ApiKey(models.Model):
    """A caller's credential. Only its prefix, which is its identity, and a hash are stored."""

    class Scope(models.TextChoices):
        """What a key may do: call models, or also manage the registry."""

        PREDICT = "predict"
        MANAGE = "manage"

    name = models.CharField(max_length=100)
    prefix = models.CharField(max_length=12, unique=True, editable=False)
    digest = models.CharField(max_length=64, editable=False)
    # What a signing token is derived from, beside the prefix. Empty until the key is rotated.
    salt = models.CharField(max_length=32, blank=True, editable=False)
    scope = models.CharField(max_length=8, choices=Scope, default=Scope.PREDICT)
    # Names, not rows: deleting a key's only model must not widen the key to all.
    model_names = models.JSONField(default=list, blank=True)
    # With neither of these, the key reaches only the models that have no team.
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="keys")
    all_teams = models.BooleanField(default=False, db_default=False)
    signing = models.BooleanField(default=False, editable=False)
    may_trust_code = models.BooleanField(default=False)
    may_approve = models.BooleanField(default=False)
    may_read_log = models.BooleanField(default=False, db_default=False)
    # The person whose key it is, for approvals. Empty if that is not known.
    owner = models.CharField(max_length=200, blank=True)
    rate = models.PositiveIntegerField(
        null=True,
        blank=True,
        validators=[MinValueValidator(1), MaxValueValidator(10**9)],
        help_text="Requests a second, over all web processes. Empty for no limit.",
    )
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, editable=False)
    last_used_at = models.DateTimeField(null=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name = "API key"
        default_permissions = ("view", "add", "change")
        constraints = [
            models.UniqueConstraint(
                fields=["name"], condition=models.Q(revoked_at=None), name="key_name"
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def status(self) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= timezone.now() else "active"

    @property
    def valid_old_secrets(self) -> list["OldSecret"]:
        return [old for old in self.old_secrets.all() if old.valid_until > timezone.now()]

    def revoke(self) -> None:
        self.revoked_at = timezone.now()
        self.save(update_fields=["revoked_at"])


class OldSecret(models.Model):
    """A secret that a rotation replaced, and that goes on working for a while."""

    key = models.ForeignKey(ApiKey, models.CASCADE, related_name="old_secrets")
    digest = models.CharField(max_length=64)
    salt = models.CharField(max_length=32, blank=True)
    valid_until = models.DateTimeField()
    last_used_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"an old secret of {self.key}"
