from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0008_metadata"),
    ]

    operations = [
        migrations.CreateModel(
            name="FormPost",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("reply", models.BinaryField(null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True, db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="modelversion",
            name="chosen_json",
            field=models.TextField(default="", editable=False),
        ),
    ]
