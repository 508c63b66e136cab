import django.core.validators
import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0016_key_may_read_log"),
    ]

    operations = [
        migrations.CreateModel(
            name="Requirement",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "alias",
                    models.CharField(
                        max_length=63,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A[a-z][a-z0-9_-]{0,62}\\Z",
                                "Use a lower-case letter, then up to 62 lower-case letters, digits, '_' or '-'.",
                            )
                        ],
                    ),
                ),
                ("terms_json", models.TextField()),
                ("format", models.PositiveSmallIntegerField(default=1)),
                ("created_by", models.CharField(blank=True, max_length=200)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "ordering": ["alias", "pk"],
                "default_permissions": (),
            },
        ),
        migrations.RemoveConstraint(
            model_name="aliasmove",
            name="one_move",
        ),
        migrations.AlterField(
            model_name="aliasmove",
            name="kind",
            field=models.CharField(
                choices=[
                    ("move", "Move"),
                    ("protect", "Protected"),
                    ("unprotect", "Unprotected"),
                    ("canary", "Canary"),
                    ("canary_end", "Canary ended"),
                    ("canary_rollback", "Canary rolled back"),
                    ("shadow", "Shadow"),
                    ("shadow_end", "Shadow ended"),
                    ("require", "Requirement added"),
                    ("unrequire", "Requirement removed"),
                ],
                default="move",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="aliasmove",
            name="status",
            field=models.CharField(
                choices=[
                    ("awaiting", "Awaiting"),
                    ("evaluating", "Evaluating"),
                    ("pending", "Pending"),
                    ("done", "Done"),
                    ("failed", "Failed"),
                    ("rejected", "Rejected"),
                    ("withdrawn", "Withdrawn"),
                ],
                default="pending",
                max_length=16,
            ),
        ),
        migrations.AddConstraint(
            model_name="aliasmove",
            constraint=models.UniqueConstraint(
                condition=models.Q(("status__in", ["evaluating", "pending"])),
                fields=("model", "alias"),
                name="one_move",
            ),
        ),
        migrations.AddField(
            model_name="requirement",
            name="dataset",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.RESTRICT,
                related_name="requirements",
                to="registry.dataset",
            ),
        ),
        migrations.AddField(
            model_name="requirement",
            name="model",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE,
                related_name="requirements",
                to="registry.registeredmodel",
            ),
        ),
    ]
