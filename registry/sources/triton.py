"""A Triton model folder: config.pbtxt beside numbered versions."""

import re
from typing import Any

from batchline.codecs.source_files import Files
from batchline.core.config import VersionConfig
from batchline.core.errors import InvalidConfig
from registry.sources.carry import carry_over, read_text
from registry.sources.files import below
from registry.sources.pbtxt import Message, parse_pbtxt

MARKER = "config.pbtxt"

# A backend or platform, with its runtime here and the file that it loads by default.
_BACKENDS = {
    "onnxruntime": ("onnx", "model.onnx"),
    "onnxruntime_onnx": ("onnx", "model.onnx"),
    "pytorch": ("pytorch", "model.pt"),
    "pytorch_libtorch": ("pytorch", "model.pt"),
    "tensorflow": ("tensorflow", "model.savedmodel"),
    "tensorflow_savedmodel": ("tensorflow", "model.savedmodel"),
}
_REMEDIES = {
    "instance_group": "choose devices and copies with workers and pools",
    "label_filename": "give the labels to a translator",
    "ensemble_scheduling": "register each step as a model",
}


class _Settings:
    """A message that remembers which of its fields were read, so that the rest can be refused."""

    def __init__(self, fields: Any, place: str = "") -> None:
        if not isinstance(fields, dict):
            raise InvalidConfig(f"{place.rstrip('.')}: expected {{ ... }}", MARKER)
        self._fields: Message = dict(fields)
        self._place = place
        self._inner: list[_Settings] = []
        self._refused: list[str] = []

    def texts(self, name: str) -> list[str]:
        values = self._fields.pop(name, [])
        if not all(isinstance(value, str) for value in values):
            raise InvalidConfig(f"{self._place}{name}: expected a plain value", MARKER)
        return values

    def text(self, name: str) -> str:
        return ["", *self.texts(name)][-1]

    def flag(self, name: str) -> bool:
        return self.text(name) in ("true", "True", "t", "1")

    def numbers(self, name: str) -> list[int]:
        texts = self.texts(name)
        if not all(re.fullmatch(r"-?[0-9]{1,18}", text) for text in texts):
            raise InvalidConfig(f"{self._place}{name}: expected whole numbers", MARKER)
        return [int(text) for text in texts]

    def number(self, name: str) -> int:
        return [0, *self.numbers(name)][-1]

    def messages(self, name: str) -> list["_Settings"]:
        inner = [
            _Settings(fields, f"{self._place}{name}.") for fields in self._fields.pop(name, [])
        ]
        self._inner += inner
        return inner

    def refuse(self, name: str) -> None:
        self._refused.append(name)

    def refused(self) -> list[str]:
        own = [f"{self._place}{name}" for name in [*self._refused, *self._fields]]
        return own + [name for inner in self._inner for name in inner.refused()]


def read_folder(files: Files, given: VersionConfig) -> tuple[Files, VersionConfig]:
    """The files of the version that Triton would serve, and the config with its settings."""
    settings = _Settings(parse_pbtxt(read_text(files[MARKER], MARKER), MARKER))
    settings.text("name")
    carried: dict[str, Any] = {"runtime_options": {}}
    model = settings.text("default_model_filename")
    for key in ("platform", "backend"):
        if (backend := settings.text(key)) in _BACKENDS:
            carried["runtime"], usual = _BACKENDS[backend]
            model = model or usual
        elif backend:
            settings.refuse(f"{key} {backend!r}")
    size = settings.number("max_batch_size")
    carried["signature"] = {
        f"{side}s": _tensors(settings, side, carried.get("runtime")) for side in ("input", "output")
    }
    carried["batching"] = _batching(settings) | ({"max_items": size} if size else {})
    # With no tensors either, Triton reads the batch axis from the model, as happens here.
    if size or any(carried["signature"].values()):
        carried["batchifier"] = "stack" if size else "none"
    _read_resources(settings, carried["runtime_options"])
    version = _version(settings, files)
    if refused := list(dict.fromkeys(settings.refused())):
        remedies = [f"; {text}" for key, text in _REMEDIES.items() if key in "".join(refused)]
        problem = f"cannot honour {', '.join(refused[:30])}; remove what the model can do without"
        raise InvalidConfig(problem + "".join(remedies), MARKER)
    if version is None:
        raise InvalidConfig("found no numbered folder beside it, such as 1/model.onnx", MARKER)
    files = below(files, f"{version}/")
    if model in files:
        carried["runtime_options"]["file"] = model
    elif model:
        files = below(files, f"{model}/")
    if not files:
        raise InvalidConfig(f"the folder has no {version}/{model}", MARKER)
    return files, carry_over(carried, given, MARKER)


def _tensors(settings: _Settings, side: str, runtime: str | None) -> list[dict[str, Any]]:
    specs = []
    for tensor in settings.messages(side):
        name, datatype = tensor.text("name"), tensor.text("data_type").removeprefix("TYPE_")
        spec: dict[str, Any] = {"name": name, "datatype": datatype, "shape": tensor.numbers("dims")}
        # It only describes the tensor to clients.
        tensor.text("format")
        spec["optional"] = tensor.flag("optional")
        for flag in ("is_shape_tensor", "allow_ragged_batch", "is_non_linear_format_io"):
            if tensor.flag(flag):
                tensor.refuse(flag)
        for reshape in tensor.messages("reshape"):
            shape = reshape.numbers("shape")
            # Triton has no scalars, and spells one as [1] reshaped to [].
            if shape != spec["shape"] and (shape or spec["shape"] != [1]):
                tensor.refuse("reshape")
            spec["shape"] = shape
        # TorchScript's tensors go by position, as in INPUT__0.
        if runtime == "pytorch" and (numbered := re.fullmatch(r".*__([0-9]{1,4})", name)):
            position = int(numbered[1])
            spec["tensor"] = f"#{position}" if side == "input" else f"output_{position}"
        specs.append(spec)
    return specs


def _batching(settings: _Settings) -> dict[str, Any]:
    batching: dict[str, Any] = {}
    for dynamic in settings.messages("dynamic_batching"):
        # A preference in Triton too, and each caller's results are always in order.
        dynamic.numbers("preferred_batch_size")
        dynamic.flag("preserve_ordering")
        batching["max_delay_ms"] = dynamic.number("max_queue_delay_microseconds") / 1000
        for policy in dynamic.messages("default_queue_policy"):
            if policy.text("timeout_action") not in ("", "REJECT"):
                policy.refuse("timeout_action")
            batching["max_queued_items"] = policy.number("max_queue_size")
            batching["timeout_ms"] = -(-policy.number("default_timeout_microseconds") // 1000)
    return {key: value for key, value in batching.items() if value}


def _read_resources(settings: _Settings, options: dict[str, Any]) -> None:
    for group in settings.messages("instance_group"):
        group.text("name")
        if group.number("count") > 1:
            group.refuse("count")
        if group.text("kind") not in ("", "KIND_AUTO", "KIND_CPU"):
            group.refuse("kind")
    for parameter in settings.messages("parameters"):
        key = parameter.text("key")
        value = "".join(inner.text("string_value") for inner in parameter.messages("value"))
        if key.lower() != "intra_op_thread_count" or not re.fullmatch(r"[0-9]{1,4}", value):
            parameter.refuse(key)
        elif int(value):
            options["threads"] = int(value)


def _version(settings: _Settings, files: Files) -> int | None:
    """The newest version that the policy allows. One that allows several is refused."""
    present = {int(m[1]) for name in files if (m := re.match(r"(0|[1-9][0-9]{0,17})/", name))}
    served = sorted(present)[-1:]
    for policy in settings.messages("version_policy"):
        for latest in policy.messages("latest"):
            served = sorted(present)[-max(latest.number("num_versions"), 1) :]
        for specific in policy.messages("specific"):
            served = specific.numbers("versions")
        if policy.messages("all"):
            served = sorted(present)
    if len(served) > 1:
        settings.refuse(f"version_policy (it serves {', '.join(map(str, served[:30]))} at once)")
    return served[-1] if served else None
