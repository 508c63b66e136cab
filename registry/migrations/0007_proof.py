"""Add the table of versions' recorded answers."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0006_batching_findings"),
    ]

    operations = [
        migrations.CreateModel(
            name="Proof",
            fields=[
                (
                    "version",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="registry.modelversion",
                    ),
                ),
                ("format", models.PositiveSmallIntegerField(default=1)),
                ("python", models.CharField(max_length=16)),
                ("packages", models.JSONField()),
                ("device", models.CharField(max_length=200)),
                ("answers", models.BinaryField()),
                ("items", models.PositiveSmallIntegerField()),
                ("examples_digest", models.CharField(max_length=16)),
                ("random_outputs", models.JSONField(default=list)),
                ("changing_outputs", models.JSONField(default=list)),
                ("last_check", models.TextField(blank=True)),
                ("recorded_at", models.DateTimeField()),
                ("repeated_at", models.DateTimeField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
