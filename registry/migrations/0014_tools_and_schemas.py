"""Adds conversations, tools, schemas, penalties and their outputs to the versions that generate.

Each lists what it gained. The pipelines that exist now go on without it, since a new name could
clash with one of theirs.
"""

import json
from typing import Any

from django.db import migrations


def tensor(name: str, datatype: str, shape: list[int], **more: Any) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": shape, "optional": True, **more}


def parameter(name: str, type: str, description: str, **more: Any) -> dict[str, Any]:
    return {"name": name, "type": type, "description": description, **more}


PENALTY = {"default": 0.0, "min": -2, "max": 2}
FOR_ALL = {
    "outputs": [
        tensor("reasoning", "STRING", []),
        tensor("tool_calls", "STRING", [-1, 3]),
        tensor("cached_tokens", "INT32", []),
        tensor("reasoning_tokens", "INT32", []),
    ],
    "parameters": [
        parameter(
            "min_p", "number", "Least share of the top probability", default=0.0, min=0, max=1
        ),
        parameter("presence_penalty", "number", "Once for a used token", **PENALTY),
        parameter("frequency_penalty", "number", "For each use of a token", **PENALTY),
        parameter("logit_bias", "json", "What to add to the logits, by token id"),
        parameter("json_schema", "json", "A JSON Schema that the text must fit"),
        parameter("response_format", "json", "The same, in OpenAI's form"),
    ],
}
FOR_CHATS = {
    "inputs": [tensor("conversation", "STRING", [], json=True)],
    "parameters": [
        parameter("tools", "json", "The functions that it may call, in OpenAI's form"),
        parameter("tool_choice", "string", "auto, none, required or a function's name"),
        parameter("parallel_tool_calls", "boolean", "false for one call at most"),
        parameter("reasoning_effort", "string", "Such as none, low or high"),
    ],
}


def names(signature: dict[str, Any], kind: str) -> list[str]:
    return [spec["name"] for spec in signature.get(kind, [])]


def extend(signature: dict[str, Any]) -> list[str]:
    """Add what the signature lacks, and return the names of it."""
    added = []
    for group in [FOR_ALL, FOR_CHATS] if "messages" in names(signature, "inputs") else [FOR_ALL]:
        for kind, specs in group.items():
            new = [spec for spec in specs if spec["name"] not in names(signature, kind)]
            signature[kind] = signature.get(kind, []) + new
            added += [spec["name"] for spec in new]
    return added


def upgrade(apps: Any, schema_editor: Any) -> None:
    versions = apps.get_model("registry", "ModelVersion").objects
    gained = False
    for row in versions.filter(findings_json__contains='"generated_tokens"'):
        config, found = json.loads(row.config_json), json.loads(row.findings_json)
        caller = found.get("caller_signature", {})
        # A pipeline or a user's own code may have such outputs without being a generator.
        ours = found.get("rolling") or config.get("runtime") == "transformers"
        if ours and "prompt" in names(caller, "inputs") and (added := extend(caller)):
            extend(config["signature"])
            row.config_json, row.findings_json = dumps(config), dumps(found | {"gained": added})
            row.save(update_fields=["config_json", "findings_json"])
            gained = True
    for row in versions.filter(findings_json__contains='"graph":') if gained else ():
        if (found := json.loads(row.findings_json)).get("graph"):
            row.findings_json = dumps(found | {"ignores_gains": True})
            row.save(update_fields=["findings_json"])


def dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


class Migration(migrations.Migration):
    dependencies = [("registry", "0013_other_names")]

    operations = [migrations.RunPython(upgrade, migrations.RunPython.noop)]
