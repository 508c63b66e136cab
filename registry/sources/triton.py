"""Reads a Triton model folder, which has a config.pbtxt beside numbered versions."""

import re
from typing import Any

from batchline.codecs.files.source_files import Files
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import InvalidConfig
from registry.sources.files import below
from registry.sources.overlay import carry_over, read_text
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
# These say where, when or how fast a model runs, or describe it. They change no answer.
_HARMLESS = {
    "": "name instance_group model_warmup response_cache metric_tags model_metrics",
    "input.": "format",
    "optimization.": "graph priority cuda input_pinned_memory output_pinned_memory "
    "gather_kernel_buffer_threshold eager_batching",
    "dynamic_batching.": "preferred_batch_size preserve_ordering priority_levels "
    "default_priority_level priority_queue_policy",
    "dynamic_batching.default_queue_policy.": "allow_timeout_override",
}
# So do these parameters of the backends. They are in lower case here.
_HARMLESS_PARAMETERS = (
    "inter_op_thread_count execution_mode enable_mem_arena enable_mem_pattern "
    "memory.enable_memory_arena_shrinkage cudnn_conv_algo_search arena_extend_strategy "
    "gpu_mem_limit inference_mode disable_optimized_execution disable_cudnn enable_nvfuser "
    "enable_weight_sharing enable_cache_cleaning enable_jit_executor enable_jit_profiling "
    "enable_tensor_fuser tf_num_intra_threads tf_num_inter_threads tf_use_per_session_threads"
)


class _TrackedMessage:
    """A message that remembers which of its fields were read, so that the rest can be refused."""

    def __init__(self, fields: Any, place: str = "") -> None:
        if not isinstance(fields, dict):
            raise InvalidConfig(f"{place.rstrip('.')}: expected {{ ... }}", MARKER)
        harmless = _HARMLESS.get(place, "").split()
        self._fields: Message = {key: fields[key] for key in fields if key not in harmless}
        self._place = place
        self._inner: list[_TrackedMessage] = []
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

    def messages(self, name: str) -> list["_TrackedMessage"]:
        inner = [
            _TrackedMessage(fields, f"{self._place}{name}.")
            for fields in self._fields.pop(name, [])
        ]
        self._inner += inner
        return inner

    def refuse(self, name: str) -> None:
        self._refused.append(name)

    def refused(self) -> list[str]:
        own = [f"{self._place}{name}" for name in [*self._refused, *self._fields]]
        return own + [name for inner in self._inner for name in inner.refused()]


def read_folder(files: Files, given: VersionConfig) -> tuple[Files, VersionConfig]:
    """Return the files of the version that Triton would serve, and the config with its settings."""
    settings = _TrackedMessage(parse_pbtxt(read_text(files[MARKER], MARKER), MARKER))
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
        f"{side}s": _tensors(settings, side, carried.get("runtime"), size > 0, files)
        for side in ("input", "output")
    }
    carried["batching"] = _batching(settings) | ({"max_items": size} if size else {})
    # With no tensors either, Triton reads the batch axis from the model, as happens here.
    if size or any(carried["signature"].values()):
        carried["batchifier"] = "stack" if size else "none"
    _read_parameters(settings, carried["runtime_options"])
    # Opening it is enough to have its unknown fields refused.
    settings.messages("optimization")
    for policy in settings.messages("model_transaction_policy"):
        if policy.flag("decoupled"):
            policy.refuse("decoupled")
    version = _version(settings, files)
    if refused := list(dict.fromkeys(settings.refused())):
        remedy = "; register each step as a model" if "ensemble_scheduling" in refused else ""
        problem = f"cannot honour {', '.join(refused[:30])}; remove what the model can do without"
        raise InvalidConfig(problem + remedy, MARKER)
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


def _tensors(
    settings: _TrackedMessage, side: str, runtime: str | None, batched: bool, files: Files
) -> list[dict[str, Any]]:
    specs = []
    for tensor in settings.messages(side):
        name, datatype = tensor.text("name"), tensor.text("data_type").removeprefix("TYPE_")
        spec: dict[str, Any] = {"name": name, "datatype": datatype, "shape": tensor.numbers("dims")}
        spec["optional"] = tensor.flag("optional")
        for flag in ("is_shape_tensor", "allow_ragged_batch", "is_non_linear_format_io"):
            if tensor.flag(flag):
                tensor.refuse(flag)
        for reshape in tensor.messages("reshape"):
            spec["reshape"] = reshape.numbers("shape")
        # Triton spells a scalar so. Its clients send [N, 1], which counts as N scalars here too.
        if batched and side == "input" and (spec["shape"], spec.get("reshape")) == ([1], []):
            spec["shape"] = spec.pop("reshape")
        if labels := tensor.text("label_filename"):
            spec["classes"] = _labels(files, labels)
        # TorchScript's tensors go by position, as in INPUT__0.
        if runtime == "pytorch" and (numbered := re.fullmatch(r".*__([0-9]{1,4})", name)):
            position = int(numbered[1])
            spec["tensor"] = f"#{position}" if side == "input" else f"output_{position}"
        specs.append(spec)
    return specs


def _batching(settings: _TrackedMessage) -> dict[str, Any]:
    batching: dict[str, Any] = {}
    for dynamic in settings.messages("dynamic_batching"):
        batching["max_delay_ms"] = dynamic.number("max_queue_delay_microseconds") / 1000
        for policy in dynamic.messages("default_queue_policy"):
            if policy.text("timeout_action") not in ("", "REJECT"):
                policy.refuse("timeout_action")
            batching["max_queued_items"] = policy.number("max_queue_size")
            batching["timeout_ms"] = -(-policy.number("default_timeout_microseconds") // 1000)
    return {key: value for key, value in batching.items() if value}


def _read_parameters(settings: _TrackedMessage, options: dict[str, Any]) -> None:
    for parameter in settings.messages("parameters"):
        key = parameter.text("key")
        value = "".join(inner.text("string_value") for inner in parameter.messages("value"))
        if key.lower() == "intra_op_thread_count" and re.fullmatch(r"[0-9]{1,4}", value):
            options |= {"threads": int(value)} if int(value) else {}
        elif key == "TF_SIGNATURE_DEF":
            options["signature_key"] = value
        elif key.lower() not in _HARMLESS_PARAMETERS.split():
            parameter.refuse(key)


def _labels(files: Files, name: str) -> list[str]:
    if name not in files:
        raise InvalidConfig(f"label_filename: the folder has no {name[:200]!r}", MARKER)
    return read_text(files[name], name).rstrip().splitlines()


def _version(settings: _TrackedMessage, files: Files) -> int | None:
    """Return the version that the policy serves. A policy that serves several is refused."""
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
