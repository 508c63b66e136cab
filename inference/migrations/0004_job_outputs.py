"""Keeps a job's columns as they were where its version has gained outputs, so its parts stay alike."""

import json
from typing import Any

from django.db import migrations


def pin_outputs(apps: Any, schema_editor: Any) -> None:
    versions = apps.get_model("registry", "ModelVersion").objects
    for version in versions.filter(findings_json__contains='"gained":').select_related("model"):
        found = json.loads(version.findings_json)
        outputs = [spec["name"] for spec in found["caller_signature"]["outputs"]]
        earlier = [name for name in outputs if name not in found.get("gained", ())]
        jobs = apps.get_model("inference", "Job").objects
        for job in jobs.filter(model_name=version.model.name, version_number=version.number):
            options = json.loads(job.options_json)
            if options.get("format", "jsonl") != "jsonl" and not options.get("outputs"):
                job.options_json = json.dumps(options | {"outputs": earlier})
                job.save(update_fields=["options_json"])


class Migration(migrations.Migration):
    dependencies = [
        ("inference", "0003_job_input_rate_dialect"),
        ("registry", "0014_tools_and_schemas"),
    ]

    operations = [migrations.RunPython(pin_outputs, migrations.RunPython.noop)]
