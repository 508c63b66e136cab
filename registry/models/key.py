from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.utils import timezone


class ApiKey(models.Model):
    """A caller's credential. Only its prefix and a hash are stored."""

    class Scope(models.TextChoices):
        PREDICT = "predict"
        MANAGE = "manage"

    name = models.CharField(max_length=100)
    prefix = models.CharField(max_length=12, unique=True, editable=False)
    digest = models.CharField(max_length=64, editable=False)
    scope = models.CharField(max_length=8, choices=Scope, default=Scope.PREDICT)
    # Names, not rows: deleting a key's only model must not widen the key to all.
    model_names = models.JSONField(default=list, blank=True)
    signing = models.BooleanField(default=False, editable=False)
    may_trust_code = models.BooleanField(default=False)
    may_approve = models.BooleanField(default=False)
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

    def revoke(self) -> None:
        self.revoked_at = timezone.now()
        self.save(update_fields=["revoked_at"])
