"""A virtual environment for each peer, since their dependencies clash with batchline's."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from benchmarks import BenchmarkFailed
from benchmarks.report import progress


def as_here(*packages: str) -> list[str]:
    """Requirements for the releases that are installed here, so that all servers run the same."""
    return [f"{name}=={version(name).partition('+')[0]}" for name in packages]


[ONNX_RUNTIME] = as_here("onnxruntime")


def environment(name: str, requirements: Sequence[str]) -> Path:
    """The `bin` folder of an environment with these requirements, built by uv on first use."""
    digest = hashlib.sha256(repr((sys.version, sorted(requirements))).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "batchline-benchmarks" / f"{name}-{digest}"
    complete = folder / "complete"
    with FileLock(f"{folder}.lock"):
        if not complete.exists():
            progress(f"Installing {name} into {folder}")
            _uv(folder, "venv", "--clear", "--python", sys.executable, str(folder))
            # As in scripts/test-heavy, a PyTorch for the CPU may lie where pip would look.
            links = [f"--find-links={at}" for at in os.environ.get("PIP_FIND_LINKS", "").split()]
            _uv(folder, "pip", "install", "--python", str(folder), *links, *requirements)
            complete.touch()
    return folder / "bin"


def _uv(folder: Path, *arguments: str) -> None:
    try:
        subprocess.run(["uv", "--quiet", *arguments], check=True, cwd=folder.parent)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkFailed(f"could not build {folder} with uv: {error}") from error
