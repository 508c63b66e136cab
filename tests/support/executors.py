"""Executors around plain functions, for tests that need no worker."""

from pathlib import Path

from batchline.core.config.version_config import RAW, parse_config
from batchline.core.data.batchifiers import item_signature
from batchline.core.data.checks import check_rows
from batchline.core.interfaces.runtime import Runtime
from batchline.core.versions import InspectionResult, Version
from batchline.translators import make_translator
from workers.execution.executor import Executor


def specs(**tensors):
    """`specs(x=("FP32", 4))` is a list of one tensor, of shape [4]."""
    return [{"name": n, "datatype": d, "shape": shape} for n, (d, *shape) in tensors.items()]


def executor_for(predict, inputs, outputs, *, folder=None, own=None, device="cpu", **config):
    """`own` is a Translator object. `executor.runtime.calls` holds each call's input shapes."""

    class Model(Runtime):
        calls = []

        def predict(self, inputs):
            self.calls.append({name: array.shape for name, array in inputs.items()})
            return predict(inputs)

    config = parse_config({"signature": {"inputs": inputs, "outputs": outputs}, **config})
    folder = folder or Path(__file__).with_name("no files")
    translator = own or make_translator(config.translator or RAW, folder)
    signature = item_signature(config)
    if translator:
        signature = translator.load(folder, signature)
    version = Version("uid", "model", 1, config, InspectionResult(signature))
    return Executor(
        version, predict if isinstance(predict, Runtime) else Model(), translator, device
    )


def run(executor, *rows, parameters=None):
    """Each row's outputs as lists, or its error. Every row is a block, as from its own caller."""
    checked = check_rows(executor.version.signature, rows, parameters)
    blocks = [block.slice(i, i + 1) for block in checked.blocks for i in range(len(block))]
    done = executor.run(sorted(blocks, key=lambda block: block.indexes))
    answered = sorted([*done.errors, *(index for block in done.blocks for index in block.indexes)])
    assert answered == sorted(block.indexes[0] for block in blocks)
    done.count = len(rows)
    done.errors |= checked.errors
    return [
        {name: array.tolist() for name, array in row.items()} if isinstance(row, dict) else row
        for row in done.rows()
    ]
