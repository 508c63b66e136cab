from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("inference", "0008_feedback"),
    ]

    operations = [
        migrations.CreateModel(
            name="WrittenFormat",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100, unique=True)),
                ("number", models.PositiveIntegerField()),
                ("release", models.CharField(max_length=100)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
