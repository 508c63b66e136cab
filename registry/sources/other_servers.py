"""Refuses TorchServe, DJL Serving and MLServer folders whose settings would be lost here."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from batchline.codecs.files.source_files import Files
from batchline.core.config.options import error_text
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import InvalidConfig
from registry.sources.overlay import read_text

# These name the model, or say where and how fast it runs. They are in lower case here.
_DJL_HARMLESS = re.compile(
    r"engine|load_on_devices|job_queue_size|batch_size|max_batch_delay|max_idle_time"
    r"|log_(model|request)_metric|metrics_aggregation|retry_threshold"
    r"|([cg]pu\.)?(minworkers|maxworkers|required_memory_mb|reserved_memory_mb)"
    r"|option\.(modelname|maplocation|interopnumthreads|intraopnumthreads|executionmode|optlevel"
    r"|memorypatternoptimization|cpuarenaallocator|disablepersessionthreads"
    r"|predict_timeout|model_loading_timeout|parallel_loading)"
)
_MLSERVER_HARMLESS = (
    "name", "platform", "versions", "inputs", "outputs", "max_batch_size", "max_batch_time",
    "parallel_workers", "warm_workers", "cache_enabled",
)  # fmt: skip
_MLSERVER_HARMLESS_PARAMETERS = (
    "uri", "version", "format", "content_type", "environment_path", "environment_tarball",
    "inference_pool_gid", "autogenerate_inference_pool_gid",
)  # fmt: skip
# MLServer's runtimes that only call the model, as those here do.
_MLSERVER_PLAIN = re.compile(r"mlserver_(sklearn|xgboost|lightgbm|catboost|mlflow)\.[\w.]+")


def refuse_dropped_settings(files: Files, config: VersionConfig) -> None:
    """Raise InvalidConfig if the files hold another server's settings that affect its answers.

    A version with a translator or its own Python code is not checked, since it defines its own
    preprocessing and postprocessing.
    """
    if config.translator or config.runtime == "python" or "model.py" in files:
        return
    for name, file in files.items():
        for marker, read in _READERS.items():
            if not f"/{name}".endswith(f"/{marker}"):
                continue
            try:
                dropped = read(read_text(file, name))
            except (msgspec.DecodeError, RecursionError) as error:
                raise InvalidConfig(f"cannot be read: {error_text(error)}", name) from error
            if dropped:
                raise InvalidConfig(
                    f"cannot honour {', '.join(dropped):.1000}; declare a translator that does the "
                    "same, or add `translator: raw` to serve the model alone",
                    name,
                )


class _TorchServeManifest(msgspec.Struct):
    model: dict[str, Any] = {}


class _ModelSettings(msgspec.Struct):
    parameters: dict[str, Any] | None = None


def _torchserve(text: str) -> list[str]:
    """Report the archive's handler, which always holds its preprocessing and postprocessing."""
    return [
        f"the handler {msgspec.json.decode(text, type=_TorchServeManifest).model.get('handler')!r}"
    ]


def _djl(text: str) -> list[str]:
    keys = re.findall(r"^[ \t]*([^\s#!=:][^\s=:]*)", "\n".join(text.splitlines()), re.MULTILINE)
    return [key for key in keys if not _DJL_HARMLESS.fullmatch(key.lower())]


def _mlserver(text: str) -> list[str]:
    parameters = msgspec.json.decode(text, type=_ModelSettings).parameters or {}
    settings = msgspec.json.decode(text)
    dropped = [
        k for k in settings if k not in (*_MLSERVER_HARMLESS, "implementation", "parameters")
    ]
    if (runtime := settings.get("implementation")) and not _MLSERVER_PLAIN.fullmatch(str(runtime)):
        dropped.append(f"the implementation {runtime!r}")
    for key, value in parameters.items():
        if key == "extra" and isinstance(value, dict):
            # A classifier gives both its labels and its probabilities here.
            served = (("predict_fn", "predict"), ("predict_fn", "predict_proba"))
            dropped += [
                f"parameters.extra.{pair[0]}" for pair in value.items() if pair not in served
            ]
        elif value and key not in _MLSERVER_HARMLESS_PARAMETERS:
            dropped.append(f"parameters.{key}")
    return dropped


_READERS: dict[str, Callable[[str], list[str]]] = {
    "MAR-INF/MANIFEST.json": _torchserve,
    "serving.properties": _djl,
    "model-settings.json": _mlserver,
}
