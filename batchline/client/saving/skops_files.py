"""Writes a skops file whose bytes depend only on the model."""

import json
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import ZipFile, ZipInfo

from batchline.client.saving.saved_model import cause_of
from batchline.core.config.skops_types import import_skops, needing_trust

_SCHEMA = "schema.json"


def write_skops(model: Any, file: Path) -> str:
    """Write the file and return "", or return why a server could not load it without trust."""
    skops = import_skops()
    try:
        data = skops.dumps(model)
        types = skops.get_untrusted_types(data=data)
        if unknown := needing_trust(types):
            return f"it holds {', '.join(unknown[:20])}"
        # skops saves some objects that it cannot restore.
        skops.loads(data, trusted=types)
    except Exception as error:
        return f"skops cannot save it ({cause_of(error)})"
    with ZipFile(BytesIO(data)) as source, ZipFile(file, "w") as target:
        schema = json.loads(source.read(_SCHEMA))
        members: dict[str, str] = {}
        _renumber(schema, {}, members)
        # A bare ZipInfo has a fixed time.
        target.writestr(ZipInfo(_SCHEMA), json.dumps(schema))
        for old, new in members.items():
            target.writestr(ZipInfo(new), source.read(old))
    return ""


def _renumber(node: Any, ids: dict[Any, int], members: dict[str, str]) -> None:
    """Replace the memory addresses and random names in a schema by numbers in order of use."""
    if isinstance(node, dict) and isinstance(loader := node.get("__loader__"), str):
        if loader == "SetNode":
            node["content"].sort(key=lambda element: str(element.get("content")))
        if "__id__" in node:
            # Whether two equal numbers or texts are one object is an accident.
            identity = node["content"] if loader == "JsonNode" else node["__id__"]
            node["__id__"] = ids.setdefault(identity, len(ids) + 1)
        if name := node.get("file"):
            node["file"] = members.setdefault(name, f"{len(members)}{PurePosixPath(name).suffix}")
    if isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            _renumber(inner, ids, members)
