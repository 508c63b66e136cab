"""Manifests, and plans made from them without a registry."""

import yaml

from batchline.core.config.version_config import parse_config
from batchline.core.errors import NotFound
from batchline.core.pipelines.manifest import read_manifest
from batchline.core.pipelines.plan import complete, make_plan
from batchline.core.versions import InspectionResult, Version
from tests.support.models import tensor


def step(name, *inputs, **fields):
    return {"name": name, **({"inputs": list(inputs)} if inputs else {}), **fields}


def output(*steps, **fields):
    return {"steps": list(steps), **fields}


def manifest(steps, answer, **more):
    """In it, the request is `p`."""
    spec = {"steps": steps, "output": output(answer) if isinstance(answer, str) else answer, **more}
    head = {"apiVersion": "mlops.seldon.io/v1alpha1", "kind": "Pipeline", "metadata": {"name": "p"}}
    return yaml.safe_dump(head | {"spec": spec}).encode()


class Models(dict):
    """Ready versions by their model's name. A tensor given as a name alone is an FP32 scalar."""

    def add(self, name, inputs, outputs, **more):
        sides = [
            [tensor(t) if isinstance(t, str) else t for t in side] for side in (inputs, outputs)
        ]
        config = parse_config({"signature": {"inputs": sides[0], "outputs": sides[1], **more}})
        self[name] = Version(name, name, 1, config, InspectionResult(config.signature))
        return self

    def find(self, path, ref):
        if ref.model not in self:
            raise NotFound(f"no model named {ref.model!r}")
        return self[ref.model]

    def save(self, text, name="p", config=None):
        version = Version(name, name, 1, parse_config(config))
        self[name] = complete(version, *read_manifest(text, name), self.find)
        return self[name]

    def plan(self, steps, answer, config=None):
        return make_plan(self.save(manifest(steps, answer), config=config), self.find)
