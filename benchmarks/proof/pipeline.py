"""A pipeline of the model with known answers, which gives the same outputs as the model."""

import json

from benchmarks.proof import known
from tests.support.stack import Stack

NAME = "known-pipeline"
# Two branches, a trigger and a join. The answer is the last step's, and its mark the first's.
_SPEC = {
    "steps": [
        {"name": "left", "model": known.NAME},
        {"name": "right", "model": known.NAME},
        {"name": "last", "model": known.NAME, "inputs": ["left.inputs"], "triggers": ["right"]},
    ],
    "output": {"steps": ["last.outputs.y", "left.outputs.run"]},
}


def register(stack: Stack) -> None:
    manifest = stack.folder / "pipeline.yaml"
    manifest.write_text(json.dumps({"kind": "Pipeline", "spec": _SPEC}))
    stack.register(NAME, manifest)


def for_a_third(items: range) -> str:
    """The model that a request goes to: always the same for the same items."""
    return NAME if items.start % 3 == 0 else known.NAME
