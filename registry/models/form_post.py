"""Defines the table of recent posts of the admin's forms, by which a repeated one acts once."""

from django.db import models


class FormPost(models.Model):
    """A form that a browser has sent, and the reply to give if it sends the same again.

    It is kept in the database, so that the admin works while Redis is down.
    """

    announces_changes = False

    digest = models.CharField(max_length=64, unique=True)
    # Null while the first post is being worked on. Encrypted, since it may show a key's secret.
    reply = models.BinaryField(null=True)
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"a post at {self.created_at}"
