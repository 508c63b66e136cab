"""Infinity, and the trial that finds its fastest engine and batch size."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks import stacks
from benchmarks.embeddings.callers import Endpoint, Pass
from benchmarks.environments import ONNX_RUNTIME, as_here, environment
from benchmarks.report import progress
from tests.support.processes import free_port

TITLE = "Infinity 0.0.78"
_REQUIREMENTS = [
    "infinity-emb[server,torch,optimum,ct2]==0.0.78",
    # With optimum 2, it finds no ONNX file in a folder, and has no BetterTransformer.
    "optimum==1.24.0",
    # The latest releases of these do not work with its numpy and transformers.
    "pyarrow<21",
    "ctranslate2==4.6.0",
    ONNX_RUNTIME,
]
REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
_ONNX_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
# Infinity's `--engine` and `--dtype`, and the published ONNX file that it is given.
ENGINES = {
    "optimum-int8": ("optimum", "auto", "onnx/model_quantized.onnx"),
    "optimum": ("optimum", "auto", "onnx/model.onnx"),
    "torch-int8": ("torch", "int8", None),
    "torch": ("torch", "float32", None),
    "ctranslate2": ("ctranslate2", "float32", None),
}
# It sorts waiting texts by length and pads each batch, so small batches can be the fastest.
_BATCHES = (1, 2, 4, 8, 32)
_FIRST_BATCH = 4


class Setting(NamedTuple):
    engine: str
    batch: int

    def __str__(self) -> str:
        return f"{self.engine}, batches of {self.batch}"


@contextmanager
def fastest(
    engines: Sequence[str], folder: Path, measure: Callable[[Endpoint], Pass]
) -> Iterator[tuple[Setting, Endpoint, dict[Setting, Pass]]]:
    """Try the engines, and then the best one's batch sizes. Yield the winner, and all trials."""
    trials: dict[Setting, Pass] = {}

    def winner(endpoints: dict[Setting, Endpoint]) -> Setting:
        for setting, endpoint in endpoints.items():
            trials[setting] = measure(endpoint)
            progress(f"trial: Infinity, {setting}: {trials[setting].per_second:.0f} texts/s")
        return max(endpoints, key=lambda setting: trials[setting].per_second)

    engine = engines[0]
    if len(engines) > 1:
        with _serve([Setting(name, _FIRST_BATCH) for name in engines], folder) as endpoints:
            engine = winner(endpoints).engine
    with _serve([Setting(engine, batch) for batch in _BATCHES], folder) as endpoints:
        best = winner(endpoints)
        yield best, endpoints[best], trials


@contextmanager
def _serve(settings: Sequence[Setting], folder: Path) -> Iterator[dict[Setting, Endpoint]]:
    """One process with a model for each setting."""
    needs = [*_REQUIREMENTS, *as_here("torch")]
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [environment("infinity", needs) / "infinity_emb", "v2", "--host=127.0.0.1"]
    command += [f"--port={port}", "--device=cpu", "--pooling-method=mean", "--log-level=warning"]
    command += ["--no-model-warmup", "--no-trust-remote-code"]
    for setting in settings:
        engine, dtype, _ = ENGINES[setting.engine]
        command += [f"--model-id={_model(setting.engine, folder)}", f"--engine={engine}"]
        command += [f"--dtype={dtype}", f"--batch-size={setting.batch}"]
        # BetterTransformer leaves no layer that PyTorch's INT8 would quantize.
        command += [f"--{'no-' * (dtype == 'int8')}bettertransformer"]
        command += [f"--served-model-name={setting}"]
    env = {"HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    env |= {"INFINITY_ANONYMOUS_USAGE_STATS": "false"}
    with stacks.peer(command, folder / "infinity.log", env, f"{url}/health"):
        yield {setting: _endpoint(url, str(setting)) for setting in settings}


def _endpoint(url: str, model: str) -> Endpoint:
    return Endpoint(
        f"{url}/embeddings",
        lambda texts: {"model": model, "input": texts},
        lambda reply: [entry["embedding"] for entry in reply["data"]],
    )


def _model(engine: str, folder: Path) -> Path:
    """A folder for each engine, since Infinity saves an optimized graph there, and reuses any."""
    model, onnx = folder / engine, ENGINES[engine][2]
    if not model.exists():
        wanted = ["*.json", "*.txt", "model.safetensors"]
        shutil.copytree(snapshot_download(REPOSITORY, allow_patterns=wanted), model)
        if onnx:
            shutil.copy(hf_hub_download(_ONNX_REPOSITORY, onnx), model)
    return model
