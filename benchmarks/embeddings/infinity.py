"""Infinity, and the trial that finds its fastest engine and batch size."""

import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks import stacks
from benchmarks.embeddings.callers import Endpoint, Pass, rerank_endpoint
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
# Optimum expects PyTorch's older exporter, whose graphs it knows how to fuse.
_EXPORT = """
import functools, sys, torch
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
from optimum.exporters.onnx import main_export
main_export(*sys.argv[1:], task="text-classification", do_validation=False)
"""


class Model(NamedTuple):
    """A model for Infinity. With no `onnx_repository`, its ONNX file is exported here."""

    repository: str
    onnx_repository: str | None
    # Given the server's address and the model's name there.
    endpoint: Callable[[str, str], Endpoint]


EMBEDDER = Model(
    "sentence-transformers/all-MiniLM-L6-v2",
    "Xenova/all-MiniLM-L6-v2",
    lambda url, name: Endpoint(
        f"{url}/embeddings",
        lambda texts: {"model": name, "input": texts},
        lambda reply: [entry["embedding"] for entry in reply["data"]],
    ),
)
RERANKER = Model(
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    None,
    lambda url, name: rerank_endpoint(f"{url}/rerank", name),
)


class Setting(NamedTuple):
    engine: str
    batch: int

    def __str__(self) -> str:
        return f"{self.engine}, batches of {self.batch}"


@contextmanager
def fastest(
    model: Model, engines: Sequence[str], folder: Path, measure: Callable[[Endpoint], Pass]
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
        with _serve(model, [Setting(name, _FIRST_BATCH) for name in engines], folder) as endpoints:
            engine = winner(endpoints).engine
    with _serve(model, [Setting(engine, batch) for batch in _BATCHES], folder) as endpoints:
        best = winner(endpoints)
        yield best, endpoints[best], trials


@contextmanager
def _serve(
    model: Model, settings: Sequence[Setting], folder: Path
) -> Iterator[dict[Setting, Endpoint]]:
    """One process with a model for each setting."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [_programs() / "infinity_emb", "v2", "--host=127.0.0.1"]
    command += [f"--port={port}", "--device=cpu", "--pooling-method=mean", "--log-level=warning"]
    command += ["--no-model-warmup", "--no-trust-remote-code"]
    for setting in settings:
        engine, dtype, _ = ENGINES[setting.engine]
        command += [f"--model-id={_files(model, setting.engine, folder)}", f"--engine={engine}"]
        command += [f"--dtype={dtype}", f"--batch-size={setting.batch}"]
        # BetterTransformer leaves no layer that PyTorch's INT8 would quantize.
        command += [f"--{'no-' * (dtype == 'int8')}bettertransformer"]
        command += [f"--served-model-name={setting}"]
    env = {"HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    env |= {"INFINITY_ANONYMOUS_USAGE_STATS": "false"}
    with stacks.peer(command, folder / "infinity.log", env, f"{url}/health"):
        yield {setting: model.endpoint(url, str(setting)) for setting in settings}


def _programs() -> Path:
    return environment("infinity", [*_REQUIREMENTS, *as_here("torch")])


def _files(model: Model, engine: str, folder: Path) -> Path:
    """A folder for each engine, since Infinity saves an optimized graph there, and reuses any."""
    files, onnx = folder / engine, ENGINES[engine][2]
    if not files.exists():
        wanted = ["*.json", "*.txt", "model.safetensors"]
        shutil.copytree(snapshot_download(model.repository, allow_patterns=wanted), files)
        if onnx and model.onnx_repository:
            shutil.copy(hf_hub_download(model.onnx_repository, onnx), files)
        elif onnx:
            shutil.copy(_exported(model, files), files)
    return files


def _exported(model: Model, files: Path) -> Path:
    """A classifier's ONNX file, as Optimum exports it. It is kept in Infinity's environment."""
    folder = _programs().parent / "exports" / model.repository
    if not folder.exists():
        progress(f"Exporting {model.repository} to ONNX")
        made = files.with_name("export")
        subprocess.run([_programs() / "python", "-c", _EXPORT, files, made], check=True)
        shutil.move(made, folder)
    return folder / "model.onnx"
