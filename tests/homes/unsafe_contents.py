"""What the home in `unsafe/` holds: versions that its release served wrongly, or with leaks."""

import numpy as np
from onnx import helper

from tests.support import models


def fill(stack):
    """Register the versions, stop the release, and return the keys."""
    up, folder = stack.start_up(), stack.folder

    def python(name, predict, config, **options):
        source = models.python_model(folder / name, predict, **options)
        stack.register(name, source, config, trust_code=True)

    python("sorts", 'assert x.min() > 100; return {"y": np.sort(x)}', models.config())
    with_default = models.config()
    with_default["signature"]["parameters"] = [{"name": "k", "type": "number", "default": 1}]
    python("centres", 'return {"y": x - x.mean()}', with_default, parameters=True)
    python("doubles", 'return {"y": 2 * x}', with_default, parameters=True)
    python("fills", 'return {"y": np.where(np.isnan(x), np.nanmean(x), x)}', models.config())
    times = {"examples": [{"inputs": {"x": 1700000000.5, "end": 1700000030.5}}]}
    python("lasts", 'return {"y": inputs["end"] - x}', times)
    nodes = [helper.make_node("CumSum", ["x", "axis"], ["y"])]
    edges = [models.edge("x", shape=["time", 1])], [models.edge("y", shape=["time", 1])]
    graph = models.onnx_graph(nodes, *edges, {"axis": np.int64(0)})
    stack.register("sums", models.save_onnx(folder / "sums", graph))
    stack.register("scales", models.scale_onnx(folder / "scales"))
    up.terminate()
    return {"keys": {"predict": stack.key, "manage": stack.manage_key}}
