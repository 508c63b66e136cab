"""Other servers' clients, each installed once in a cached folder, since their pins conflict."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchline-tests"


def python_with(*requirements):
    """The interpreter of an environment that holds these and pytest."""

    def build(folder):
        _run("uv", "venv", "--python", sys.executable, folder)
        _run("uv", "pip", "install", "--python", folder, "pytest", *requirements)

    return _cached("uv", requirements, build) / "bin" / "python"


def conda_prefix(*packages):
    def build(folder):
        _run("micromamba", "create", "--yes", "--prefix", folder, "-c", "conda-forge", *packages)

    return _cached("micromamba", packages, build)


def perf_analyzer():
    """The command. Its wheel needs glibc 2.38, so it runs on conda-forge's, whatever the host's."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("perf_analyzer is set up for Linux on x86-64 only")
    wheel = "perf-analyzer==2.60.0"
    options = "--no-deps", "--python-platform", "x86_64-manylinux_2_38"
    folder = _cached(
        "uv", [wheel], lambda to: _run("uv", "pip", "install", "-t", to, *options, wheel)
    )
    prefix = conda_prefix("sysroot_linux-64=2.39", "libstdcxx", "openssl=3", "libzlib")
    glibc = prefix / "x86_64-conda-linux-gnu" / "sysroot" / "lib64"
    program = folder / "perf_analyzer" / "bin" / "perf_analyzer"
    return [glibc / "ld-linux-x86-64.so.2", "--library-path", f"{glibc}:{prefix}/lib", program]


def _cached(tool, contents, build):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool} to install {contents[0]}")
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = CACHE / hashlib.sha256(repr((sys.version, contents)).encode()).hexdigest()[:16]
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            (folder / "complete").touch()
    return folder


def _run(*arguments):
    subprocess.run(arguments, check=True, cwd=CACHE)
