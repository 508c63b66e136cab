"""Make stored versions safe that were registered under a weaker test of batching."""

from typing import Any

import msgspec
from django.db import migrations

_UNTESTED = "Batching is untested, since "
_GRAPHS = ("onnx", "pytorch", "tensorflow", "remote")


def revise_versions(apps: Any, _editor: object) -> None:
    for row in apps.get_model("registry", "ModelVersion").objects.filter(status="ready"):
        config, findings = map(msgspec.json.decode, (row.config_json, row.findings_json))
        _run_untested_alone(findings)
        _keep_keys_apart(config, findings, row.trusted)
        _doubt_first_axis(config, findings)
        row.config_json = msgspec.json.encode(config).decode()
        row.findings_json = msgspec.json.encode(findings).decode()
        row.save(update_fields=["config_json", "findings_json"])


def _run_untested_alone(findings: dict[str, Any]) -> None:
    """Turn the note into a rule. The empty digest makes a worker repeat the test."""
    notes = findings.get("notes", [])
    if any(note.startswith(_UNTESTED) for note in notes):
        findings["notes"] = [note for note in notes if not note.startswith(_UNTESTED)]
        if not findings.get("runs_alone"):
            findings["runs_alone"] = "batching is untested. Add two different examples to test it"
            findings["untested_with"] = ""


def _keep_keys_apart(config: dict[str, Any], findings: dict[str, Any], trusted: bool) -> None:
    """What a stored pickle holds was never recorded, so each counts as its owner's code."""
    runtime = config.get("runtime")
    if findings.get("rolling"):
        return
    if runtime in ("python", "mlflow") or (runtime == "sklearn" and trusted):
        findings["keys_apart"] = (
            "it may run its owner's code. If it keeps items apart, set batching.across_keys to true"
        )
    elif any(note.startswith("Not compared in a batch") for note in findings.get("notes", [])):
        findings["keys_apart"] = "an output changes with each call, so batching cannot be tested"


def _doubt_first_axis(config: dict[str, Any], findings: dict[str, Any]) -> None:
    """Unset the batchifier of a graph whose rows affect each other: they may be time steps."""
    reason = findings.get("runs_alone", "")
    if (
        config.get("runtime") in _GRAPHS
        and _name(config.get("translator")) == "raw"
        and _name(config.get("batchifier")) == "stack"
        and (reason.startswith("its rows affect each other") or "rows for" in reason)
    ):
        del config["batchifier"]


def _name(choice: dict[str, Any] | None) -> str | None:
    return choice["name"] if choice else None


class Migration(migrations.Migration):
    dependencies = [("registry", "0005_owner_and_rotation")]

    operations = [migrations.RunPython(revise_versions)]
