"""Saves a `torch.nn.Module`: as ONNX, which holds no code, or with trust by `torch.export`."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.utils import _pytree as pytree

from batchline.client.saving.packages import environment_of
from batchline.client.saving.saved_model import SavedModel, cause_of, not_a_model
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Datatype, Tensors, datatype_of
from batchline.core.errors import Forbidden, InvalidConfig

_OR_TRUST = "pass trust_code=True to send a torch.export program, which can run code"


def save(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    if not isinstance(model, torch.nn.Module):
        raise not_a_model(model, "a torch.nn.Module")
    if example is None:
        raise InvalidConfig("a torch module is saved by running it, so give some inputs", "example")
    if torch.__version__ < "2.6":
        raise InvalidConfig(f"saving a module needs PyTorch 2.6, and this is {torch.__version__}")
    module = _on_cpu(model)
    inputs = partial(_inputs, module)
    # With one row, the batch axis would be taken for a constant.
    rows = {name: array[[0, -1]] for name, array in inputs(example).items()}
    named, tensors = _Named(module, list(rows)), tuple(map(torch.from_numpy, rows.values()))

    def answer(rows: Any) -> Tensors:
        with evaluating(named), torch.no_grad():
            outputs = named(*map(torch.tensor, inputs(rows).values()))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    try:
        outputs = list(answer(rows))
    except Exception as error:
        raise InvalidConfig(f"the module fails on it: {cause_of(error)}", "example") from error
    with evaluating(named), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Tracing for ONNX would keep just one branch of an `if` on the data. This refuses it.
        program = _export(named, tensors)
        if trust_code:
            _write_program(program, folder / "model.pt2")
        else:
            _write_onnx(named, tensors, outputs, folder / "model.onnx")
    # A program names its inputs by position. The columns of a frame fill its one input.
    columns = tuple(map(str, getattr(example, "columns", ())))
    specs = tuple(
        TensorSpec(
            name,
            cast(Datatype, datatype_of(array)),
            array.shape[1:],
            tensor=f"#{position}",
            columns=columns,
            booleans=bool(columns) and array.dtype != bool,
        )
        for position, (name, array) in enumerate(rows.items())
    )
    config = VersionConfig(
        "pytorch" if trust_code else "onnx",
        signature=Signature(specs),
        environment=environment_of(["torch"] if trust_code else []),
    )
    return SavedModel(config, answer, inputs)


def in_full_precision(module: Any) -> bool:
    """Return whether a module computes as a worker will, so that their answers can be compared."""
    return all(p.dtype == torch.float32 for p in module.parameters() if p.is_floating_point())


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Put a module in evaluation mode, and afterwards each of its parts back in its own mode."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


class _Named(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Calls a module with its tensors in order, and names those of its result."""

    def __init__(self, module: Any, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *tensors: Any) -> dict[str, Any]:
        if self.names == _argument_names(self.module, len(tensors)):
            result = self.module(*tensors)
        else:
            result = self.module(**dict(zip(self.names, tensors, strict=True)))
        result = result._asdict() if hasattr(result, "_asdict") else result
        by_key = isinstance(result, Mapping)
        leaves = pytree.tree_leaves_with_path(dict(result) if by_key else result)
        found = [(path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        return {
            ".".join(str(step).strip(".[]'") for step in path) if by_key else f"output_{n}": leaf
            for n, (path, leaf) in enumerate(found)
        }


def _on_cpu(model: Any) -> Any:
    """Unwrap a module. If it is on a GPU or in half precision, return a copy for the CPU."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.jit.ScriptModule):
        raise InvalidConfig("save TorchScript with torch.jit.save, and register that file")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise InvalidConfig(f"the {type(model).__name__} has no weights yet; train it first")
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors):
        return deepcopy(model).cpu().float()
    return model if all(t.device.type == "cpu" for t in tensors) else deepcopy(model).cpu()


def _argument_names(module: Any, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{position}" for position in range(len(names), count))][:count]


def _inputs(module: Any, rows: Any) -> Tensors:
    """Return an example's arrays by argument. A dict names them, and a tuple has them in order."""
    if not isinstance(rows, Mapping):
        given = rows if isinstance(rows, tuple) else (rows,)
        rows = dict(zip(_argument_names(module, len(given)), given, strict=True))
    weights = next((p for p in module.parameters() if p.is_floating_point()), None)
    looks_up = any("Embedding" in type(part).__name__ for part in module.modules())
    arrays = {}
    for name, values in rows.items():
        try:
            if not isinstance(values, torch.Tensor):
                array = np.array(values)
                values = torch.from_numpy(array.astype(float) if array.dtype == object else array)
                # A list's or a table's 1 and 2 mean floats to a module that looks nothing up.
                is_exact = isinstance(rows[name], np.ndarray) or looks_up or weights is None
                values = values if is_exact else values.double()
            if values.is_floating_point() and weights is not None:
                values = values.to(weights.dtype)
            arrays[name] = values.detach().cpu().numpy()
        except (TypeError, ValueError) as error:
            problem = f"{name} is not an array of numbers ({cause_of(error)})"
            raise InvalidConfig(problem, "example") from error
        if not (values.ndim and len(values)):
            raise InvalidConfig(f"{name} has no rows", "example")
    return arrays


def _export(named: _Named, tensors: tuple[Any, ...]) -> Any:
    batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors)
    try:
        return torch.export.export(named, tensors, dynamic_shapes=(batch,), strict=False)
    except Exception as error:
        raise InvalidConfig(
            f"torch.export cannot record the module for any batch size ({cause_of(error)}); "
            "serve it as a python version"
        ) from error


def _write_program(program: Any, file: Path) -> None:
    # The example's rows are not the model's to keep, and these notes hold paths and addresses.
    program._example_inputs = None
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if hasattr(graph, "graph") else ():
            for note in ("stack_trace", "from_node"):
                node.meta.pop(note, None)
    with file.open("wb") as stream:
        torch.export.save(program, stream)


def _write_onnx(named: _Named, tensors: tuple[Any, ...], outputs: list[str], file: Path) -> None:
    if not find_spec("onnx"):
        raise InvalidConfig(
            f"saving a torch module safely needs `pip install onnx`. Or {_OR_TRUST}"
        )
    try:
        torch.onnx.export(
            named,
            tensors,
            str(file),
            input_names=named.names,
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in (*named.names, *outputs)},
            dynamo=False,
        )
    except Exception as error:
        raise Forbidden(f"ONNX cannot hold the module ({cause_of(error)}); {_OR_TRUST}") from error
