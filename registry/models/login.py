"""Defines the table of log-in attempts, by which log-ins are throttled."""

from django.db import models


class LoginAttempt(models.Model):
    """A recent log-in that failed or is being checked.

    It is kept in the database, so that throttling works while Redis is down.
    """

    announces_changes = False

    # Keyed digests, since people type passwords into the wrong box.
    account = models.CharField(max_length=64, db_index=True)
    source = models.CharField(max_length=64, db_index=True)
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"a log-in at {self.created_at}"
