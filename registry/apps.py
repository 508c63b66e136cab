"""Configures the registry app."""

from django.apps import AppConfig
from django.db.models.signals import post_delete, post_migrate, post_save


class RegistryConfig(AppConfig):
    """Connects the signals that announce registry changes and create the default groups."""

    name = "registry"

    def ready(self) -> None:
        import batchline.checks  # noqa: F401
        from registry.artifacts.version_files import delete_file_of
        from registry.auth.groups import make_groups
        from registry.changes import announce_change, delete_version_log, follow_pool

        post_save.connect(follow_pool, sender=self.get_model("ModelVersion"))
        post_delete.connect(delete_version_log, sender=self.get_model("ModelVersion"))
        for name in ("Dataset", "Evaluation"):
            post_delete.connect(delete_file_of, sender=self.get_model(name))
        for model in self.get_models():
            if getattr(model, "announces_changes", True):
                for signal in (post_save, post_delete):
                    signal.connect(announce_change, sender=model)
        post_migrate.connect(make_groups, sender=self)
