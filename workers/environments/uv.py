"""Runs uv to resolve and to install packages. Requirements reach it only as lines of files."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from django.conf import settings
from uv import find_uv_bin

from batchline.core.config.environment import Lock
from batchline.core.config.requirements import KNOWN_FRAMEWORKS, VARIANTS, parse_requirement
from workers.environments.needs import NEVER_INSTALLED
from workers.environments.steps import BuildFailed, OutOfRoom, Steps

_PROGRESS = r"(Download|Building|Built|Prepared|Installed)"


class NoSolution(BuildFailed):
    """The index was read, and has no releases that meet the requirements."""


def _cache_folder() -> Path:
    """Return the folder of downloads. Environments link to its files, and so share them."""
    folder: Path = settings.BATCHLINE_ENVIRONMENTS / "downloads"
    return folder


def compile_lock(
    python: str,
    requirements: Iterable[str],
    constraints: Iterable[str],
    preferred: Iterable[str],
    source_python: Path | None,
    steps: Steps,
) -> Lock:
    """Resolve requirements for this machine. Of the releases that fit, those `preferred` win.

    Only wheels count, unless `source_python` is given to build source packages with.
    """
    with TemporaryDirectory(prefix="resolve-") as name:
        scratch = Path(name)
        _write(scratch / "wanted.txt", requirements)
        _write(scratch / "bounds.txt", constraints)
        _write(scratch / "excluded.txt", NEVER_INSTALLED)
        _write(scratch / "lock.txt", preferred)
        arguments: list[str | Path] = ["pip", "compile", "wanted.txt", "--constraints=bounds.txt"]
        arguments += ["--excludes=excluded.txt", "--output-file=lock.txt"]
        arguments += ["--no-header", "--no-annotate", "--quiet"]
        arguments += [f"--python={source_python or sys.executable}", f"--python-version={python}"]
        _run([*arguments, *_sources(source_python is not None)], scratch, steps)
        lines = (scratch / "lock.txt").read_text().splitlines()
    return Lock(python, tuple(sorted(line for line in lines if line[:1].isalnum())))


def install_lock(
    lock: Lock, python: Path, folder: Path, trusted: bool, steps: Steps, locks: Sequence[int]
) -> None:
    """Make `folder/venv`, with exactly the lock's packages. Without trust, only from wheels."""
    _write(folder / "lock.txt", lock.packages)
    _run(["venv", "--quiet", "--no-project", f"--python={python}", "venv"], folder, steps, locks)
    arguments = ["pip", "install", "--python=venv/bin/python", "--no-deps", "-r", "lock.txt"]
    _run([*arguments, *_sources(trusted)], folder, steps, locks, folder / "venv")


def clean_cache() -> None:
    """Delete the downloads, once no build uses them. Built environments keep their files."""
    # uv gives up if other builds go on for minutes.
    with suppress(BuildFailed):
        _run(["cache", "clean", "--quiet"], settings.BATCHLINE_ENVIRONMENTS, Steps(lambda _: None))


def _write(file: Path, requirements: Iterable[str]) -> None:
    """Write a requirements file. Each line is parsed first, so that none can be an option."""
    lines = (parse_requirement(text, "environment") for text in requirements)
    file.write_text("".join(f"{line}\n" for line in lines))


def _sources(may_build: bool) -> list[str]:
    """Return the options that say where packages come from, and which must be wheels."""
    # Compiling a framework would take an hour, where another Python has its wheel.
    wheels = [*KNOWN_FRAMEWORKS, *VARIANTS] if may_build else [":all:"]
    index = settings.BATCHLINE_PACKAGE_INDEX
    folder = ["--no-index", f"--find-links={index}"] if index.startswith("/") else []
    return [*(f"--only-binary={name}" for name in wheels), *folder]


def _run(
    arguments: Sequence[str | Path],
    folder: Path,
    steps: Steps,
    locks: Sequence[int] = (),
    *fills: Path,
) -> None:
    variables = {
        "UV_CACHE_DIR": str(_cache_folder()),
        "UV_NO_CONFIG": "1",
        "UV_NO_PROGRESS": "1",
        "UV_PYTHON_DOWNLOADS": "never",
    }
    # Not an argument, since every user of the machine can read those.
    if (index := settings.BATCHLINE_PACKAGE_INDEX) and not index.startswith("/"):
        variables["UV_DEFAULT_INDEX"] = index
    command = [find_uv_bin(), *arguments]
    grown = [_cache_folder(), *fills] if arguments[0] == "pip" else []
    try:
        steps.run(command, folder, variables, shown=_PROGRESS, fills=grown, locks=locks)
    except OutOfRoom:
        clean_cache()
        raise
    except BuildFailed as error:
        if error.message.startswith("No solution found"):
            raise NoSolution(error.message) from None
        raise
