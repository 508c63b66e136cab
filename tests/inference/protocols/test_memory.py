import json
import subprocess
import sys
from pathlib import Path

from onnx import helper

from tests.support import models


def test_a_binary_image_costs_the_web_process_at_most_two_copies(stack, tmp_path):
    mean = models.onnx_graph(
        [helper.make_node("ReduceMean", ["x", "axes"], ["y"], keepdims=0)],
        [models.edge("x", shape=["batch", 3 * 224 * 224])],
        [models.edge("y")],
        {"axes": [1]},
    )
    stack.register("wire-mean", models.save_onnx(tmp_path, mean))
    command = [sys.executable, "-m", "tests.inference.protocols.copies", stack.key, "wire-mean"]
    repository = Path(__file__).parents[3]
    measured = json.loads(subprocess.check_output(command, env=stack.env, cwd=repository))
    assert measured["reply"]["outputs"][0]["data"] == [1]
    # The twentieth is for everything that is not the tensor.
    assert 1 <= measured["copies"] < 2.05
