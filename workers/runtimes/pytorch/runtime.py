"""Runs PyTorch programs saved by torch.export or TorchScript."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

import torch
from torch.utils import _pytree as pytree

from batchline.core.data.tensors import DTYPES, Datatype, Tensors
from batchline.core.errors import InvalidConfig
from workers.runtimes.base import ArtifactTensor, BuiltIn, Description
from workers.runtimes.pytorch import graph
from workers.runtimes.pytorch.cuda_graphs import graphed
from workers.runtimes.pytorch.device import Placement
from workers.runtimes.tabular.features import NUMBERS

# Before 2.3, PyTorch has no unsigned integers but UINT8.
_DATATYPES: dict[Any, Datatype] = {
    getattr(torch, DTYPES[name].name): name for name in NUMBERS if hasattr(torch, DTYPES[name].name)
}
_TO_BATCH = "To batch it, export it with dynamic_shapes and a torch.export.Dim as first axis."


class PytorchRuntime(BuiltIn):
    """Runs a torch.export program or a TorchScript module. The file's content tells which."""

    def load(self, path: Path, device: str) -> None:
        self._placement = Placement(device, self.options)
        self._declared = [spec.model_name for spec in self.config.signature.outputs]
        file = path / self.model
        kind = _kind(file)
        self._program = kind(file, self._placement)
        self.scripted = kind is _Scripted
        self._call = graphed(self._forward, self, self._placement)

    def describe(self) -> Description:
        program = self._program
        outputs = tuple(
            _tensor(name, value) for name, value in self._named(program.outputs).items()
        )
        return Description(
            program.inputs, outputs, max_items=program.max_items, notes=program.notes
        )

    def gives_probabilities(self, output: str) -> bool:
        return self._program.gives_probabilities(self._named(self._program.outputs).get(output))

    def stage(self, inputs: Tensors) -> Tensors:
        return {name: self._placement.pin(array) for name, array in inputs.items()}

    def predict(self, inputs: Tensors) -> Tensors:
        placement = self._placement
        with torch.inference_mode():
            outputs = self._call({name: placement.tensor(a) for name, a in inputs.items()})
            return {name: placement.array(value) for name, value in outputs.items()}

    def _forward(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return self._named(self._program(tensors))

    def _named(self, result: Any) -> dict[str, Any]:
        """Return a result's tensors by name. Unnamed ones take the declared names, in order."""
        fields = result._asdict() if hasattr(result, "_asdict") else result
        if isinstance(fields, Mapping):
            return _by_path(fields)
        tensors = list(_by_path([result]).values())
        names = [f"output_{position}" for position in range(len(tensors))]
        if len(self._declared) == len(names) and not set(self._declared) & set(names):
            names = self._declared
        return dict(zip(names, tensors, strict=True))


class _Exported:
    """A torch.export program, which states every datatype and shape."""

    def __init__(self, file: Path, placement: Placement) -> None:
        if torch.__version__ < "2.6":
            problem = f"a torch.export program needs PyTorch 2.6, and this is {torch.__version__}"
            raise InvalidConfig(f"{problem}; export it again, or save it as TorchScript", file.name)
        from torch.export.passes import move_to_device_pass

        with file.open("rb") as stream:
            program = move_to_device_pass(torch.export.load(stream), placement.device)
        _refuse_training_mode(program.graph_module, file)
        self._module = placement.convert(program.module())
        self._layout = program.call_spec.in_spec
        nodes = {node.name: node for node in program.graph.nodes}
        values = {name: node.meta.get("val") for name, node in nodes.items()}
        signature = program.graph_signature
        taken = [spec.arg for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
        # An argument that is not a tensor was fixed at export, and is passed again as it was.
        self._fixed = {arg.name: arg.value for arg in taken if hasattr(arg, "value")}
        self._arguments = [arg.name for arg in taken]
        self.inputs = tuple(_tensor(n, values[n]) for n in self._arguments if n not in self._fixed)
        given = [values.get(name) for name in signature.user_outputs]
        self.outputs = pytree.tree_unflatten(given, program.call_spec.out_spec)
        self.notes = () if self.inputs[0].shape and self.inputs[0].shape[0] == -1 else (_TO_BATCH,)
        self.max_items = _longest_first_axis(values[self.inputs[0].name], program.range_constraints)
        self._probabilities = [
            values[name]
            for name in signature.user_outputs
            if graph.exported_probabilities(nodes.get(name))
        ]
        if placement.dtype:
            self._try_precision(program, values, placement)

    def gives_probabilities(self, output: Any) -> bool:
        return any(output is value for value in self._probabilities)

    def _try_precision(self, program: Any, values: Mapping[str, Any], placement: Placement) -> None:
        """Run the program once, and raise InvalidConfig if it fails in the chosen precision.

        A program records its casts, such as `x.float()`, so other datatypes may not run.
        """
        saved = pytree.tree_leaves(program.example_inputs or ())
        examples = dict(zip(self._arguments, saved, strict=False))
        tensors = {}
        for name in self._arguments:
            if name not in self._fixed:
                like = values[name]
                shape = [
                    axis if isinstance(axis, int) else axis.node.hint or 2 for axis in like.shape
                ]
                tensor = examples[name] if examples else torch.ones(shape, dtype=like.dtype)
                dtype = placement.dtype if tensor.is_floating_point() else None
                tensors[name] = tensor.to(placement.device, dtype)
        try:
            with torch.inference_mode():
                self(tensors)
        except RuntimeError as error:
            raise InvalidConfig(
                f"the program does not run in {placement.dtype}: {str(error)[:200].strip()}. Leave "
                "precision out; for that precision, convert the model before you export it",
                "runtime_options.precision",
            ) from error

    def __call__(self, tensors: dict[str, Any]) -> Any:
        flat = [(tensors | self._fixed)[name] for name in self._arguments]
        arguments, keywords = pytree.tree_unflatten(flat, self._layout)
        return self._module(*arguments, **keywords)


class _Scripted:
    """A TorchScript module, which names its arguments and says nothing else."""

    outputs = max_items = None
    notes = ()

    def __init__(self, file: Path, placement: Placement) -> None:
        module = torch.jit.load(file, map_location=placement.device)
        arguments = module.forward.schema.arguments[1:]
        # An example's 1 and 2 mean floats to a model that has float weights and looks nothing up.
        weight = next(module.parameters(), None)
        plain = len(arguments) == 1 and "aten::embedding" not in str(module.inlined_graph)
        datatype = _DATATYPES.get(weight.dtype) if plain and weight is not None else None
        for argument in arguments:
            if str(argument.type) != "Tensor" and not argument.has_default_value():
                problem = f"its argument {argument.name} is a {argument.type}, not a tensor"
                raise InvalidConfig(f"{problem}; wrap it in a python version", file.name)
        self.inputs = tuple(
            ArtifactTensor(
                argument.name, datatype, on_request=argument.has_default_value(), also=NUMBERS
            )
            for argument in arguments
            if "Tensor" in str(argument.type)
        )
        _refuse_training_mode(module, file)
        self._module = placement.convert(module).eval()

    def gives_probabilities(self, output: Any) -> bool:
        return graph.scripted_probabilities(self._module)

    def __call__(self, tensors: dict[str, Any]) -> Any:
        return self._module(**tensors)


def _kind(file: Path) -> type[_Exported | _Scripted]:
    names = []
    if is_zipfile(file):
        with ZipFile(file) as archive:
            names = archive.namelist()
    if any(name.endswith(("archive_format", "exported_program.json")) for name in names):
        return _Exported
    if any(name.endswith("/constants.pkl") for name in names):
        return _Scripted
    raise InvalidConfig(
        "neither a torch.export program nor TorchScript; a checkpoint from torch.save lacks the "
        "model's code, so save it with torch.export.save, or load it in a python version",
        file.name,
    )


def _refuse_training_mode(module: Any, file: Path) -> None:
    if operator := graph.training_operator(module):
        raise InvalidConfig(
            f"its {operator} was recorded in training mode, so its answers would vary from call to "
            "call; call model.eval() before you export or trace it, and register it again",
            file.name,
        )


def _by_path(tree: Any) -> dict[str, Any]:
    """Return the tensors inside lists and dicts, under names such as `boxes` and `hidden.0`."""
    if isinstance(tree, torch.Tensor):
        return {"": tree}
    pairs: Any = enumerate(tree) if isinstance(tree, list | tuple) else ()
    return {
        f"{key}.{path}".removesuffix("."): tensor
        for key, inner in (tree.items() if isinstance(tree, Mapping) else pairs)
        for path, tensor in _by_path(inner).items()
    }


def _tensor(name: str, value: Any) -> ArtifactTensor:
    if not isinstance(value, torch.Tensor) or value.dtype not in _DATATYPES:
        raise InvalidConfig(f"{name} is not a tensor of a supported datatype")
    shape = tuple(axis if isinstance(axis, int) else -1 for axis in value.shape)
    return ArtifactTensor(name, _DATATYPES[value.dtype], shape)


def _longest_first_axis(tensor: Any, ranges: Mapping[Any, Any]) -> int | None:
    axis = tensor.shape[0] if tensor.ndim else 0
    allowed = None if isinstance(axis, int) else ranges.get(axis.node.expr)
    return int(allowed.upper) if allowed is not None and allowed.upper < 65_536 else None


RUNTIME = PytorchRuntime
