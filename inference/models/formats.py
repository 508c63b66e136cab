"""Defines the record of the newest formats that an installation may hold."""

from django.db import models


class WrittenFormat(models.Model):
    """The highest number that any process has written a format in, and its release.

    A process that reads only lower numbers does not start. Every release must be able to read this
    table, so it never changes.
    """

    name = models.CharField(max_length=100, unique=True)
    number = models.PositiveIntegerField()
    release = models.CharField(max_length=100)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.name} {self.number}"
