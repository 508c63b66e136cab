"""Configures the inference app."""

from django.apps import AppConfig
from django.db.models.signals import post_migrate, pre_migrate


class InferenceConfig(AppConfig):
    """Connects the signals that keep a migration from breaking the processes that run."""

    name = "inference"

    def ready(self) -> None:
        from inference.upgrades.compatibility import after_migrating, before_migrating

        pre_migrate.connect(before_migrating, sender=self)
        post_migrate.connect(after_migrating, sender=self)
