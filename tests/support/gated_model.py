"""A `python` version that says where it ran, and that a test can hold in the middle of a batch."""

from tests.support.processes import wait_until

_SOURCE = """
import os
import time
from pathlib import Path

import psutil

import batchline


class Gated(batchline.Runtime):
    def predict(self, inputs):
        gate = Path({gate!r})
        if {held} in inputs["x"]:
            (gate / "entered").touch()
            while not (gate / "open").exists():
                time.sleep(0.02)
        count = len(inputs["x"])
        home = psutil.Process(os.getppid()).environ()["BATCHLINE_HOME"]
        return {{"y": inputs["x"] * {factor}, "home": [home] * count}}
"""


class GatedModel:
    """`y` is `x` times `factor`, and `home` is the worker's. The input HELD waits for `open()`."""

    HELD = 424242

    def __init__(self, folder, factor=2):
        self._gate = folder
        self.source = folder / "source"
        self.source.mkdir(parents=True)
        code = _SOURCE.format(gate=str(folder), held=self.HELD, factor=factor)
        (self.source / "model.py").write_text(code)

    def register(self, stack, name, alias=None, **config):
        signature = {
            "inputs": [{"name": "x", "datatype": "INT64", "shape": []}],
            "outputs": [
                {"name": "y", "datatype": "INT64", "shape": []},
                {"name": "home", "datatype": "STRING", "shape": []},
            ],
        }
        config |= {"signature": signature, "examples": [{"inputs": {"x": 1}}]}
        return stack.register(name, self.source, config, trust_code=True, alias=alias)

    def wait_until_held(self):
        wait_until((self._gate / "entered").exists, "the model to get its input")

    def open(self):
        (self._gate / "open").touch()


def outputs(response):
    """Of a reply's only item."""
    assert response.status_code == 200, response.text
    [result] = response.json()["results"]
    return result["outputs"]
