"""New jobs are of format 2. A stored one keeps format 1 until a feeder takes it up."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("inference", "0001_jobs")]

    operations = [
        migrations.AlterField(
            model_name="job", name="format", field=models.PositiveSmallIntegerField(default=2)
        )
    ]
