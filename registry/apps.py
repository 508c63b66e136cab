from django.apps import AppConfig
from django.db.models.signals import post_delete, post_save


class RegistryConfig(AppConfig):
    name = "registry"

    def ready(self) -> None:
        from registry.changes import announce_change, follow_pool

        post_save.connect(follow_pool, sender=self.get_model("ModelVersion"))
        for model in self.get_models():
            for signal in (post_save, post_delete):
                signal.connect(announce_change, sender=model)
