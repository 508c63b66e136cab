from typing import Any

import django.db.models.deletion
from django.db import migrations, models

import registry.models.fields


def name_installation(apps: Any, _editor: object) -> None:
    apps.get_model("registry", "Installation").objects.create(pk=1)


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0004_archive"),
    ]

    operations = [
        migrations.CreateModel(
            name="Installation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "uid",
                    models.CharField(
                        default=registry.models.fields.new_uid, editable=False, max_length=32
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.RunPython(name_installation, migrations.RunPython.noop),
        migrations.AddField(
            model_name="apikey",
            name="salt",
            field=models.CharField(blank=True, editable=False, max_length=32),
        ),
        migrations.CreateModel(
            name="OldSecret",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64)),
                ("salt", models.CharField(blank=True, max_length=32)),
                ("valid_until", models.DateTimeField()),
                ("last_used_at", models.DateTimeField(null=True)),
                (
                    "key",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="old_secrets",
                        to="registry.apikey",
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
                "default_permissions": (),
            },
        ),
    ]
