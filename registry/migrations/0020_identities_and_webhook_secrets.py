from typing import Any

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


def link_deliveries(apps: Any, schema_editor: Any) -> None:
    """Tie the kept messages to their webhooks.

    A web process copies the secret later, since `migrate` may lack BATCHLINE_CALLBACK_SECRETS.
    """
    announced = (
        apps.get_model("registry", "Delivery")
        .objects.exclude(event__startswith="job.")
        .exclude(event__startswith="request.")
    )
    for webhook in apps.get_model("registry", "Webhook").objects.all():
        announced.filter(url=webhook.url).update(webhook=webhook)


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0019_pinned_steps"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="webhook",
            options={
                "default_permissions": ("view", "add", "change", "delete"),
                "ordering": ["name"],
            },
        ),
        migrations.AddField(
            model_name="delivery",
            name="webhook",
            field=models.ForeignKey(
                db_constraint=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="registry.webhook",
            ),
        ),
        migrations.AddField(
            model_name="webhook",
            name="secret",
            field=models.TextField(blank=True, db_default="", editable=False),
        ),
        migrations.AddField(
            model_name="webhook",
            name="own_secret",
            field=models.BooleanField(db_default=False, default=False, editable=False),
        ),
        migrations.CreateModel(
            name="OldWebhookSecret",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("secret", models.TextField(blank=True)),
                ("valid_until", models.DateTimeField()),
                (
                    "webhook",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="old_secrets",
                        to="registry.webhook",
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Identity",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("issuer", models.CharField(max_length=500)),
                ("subject", models.CharField(max_length=255)),
                (
                    "user",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="identity",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "identities",
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(fields=("issuer", "subject"), name="identity")
                ],
            },
        ),
        migrations.RunPython(link_deliveries, migrations.RunPython.noop),
    ]
