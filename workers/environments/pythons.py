"""Finds the interpreter of a minor release of Python: the worker's own, or conda-forge's."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from django.conf import settings

import batchline.launch
from workers.environments.folders import make_once, place
from workers.environments.steps import BuildFailed, Steps

OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# Run by its path, since a step gets no PYTHONPATH.
_INSTALLER = str(Path(batchline.launch.__file__).with_name("fetch_conda.py"))


def find_python(python: str, steps: Steps) -> Path:
    """Return the interpreter for a release such as "3.12", after fetching it if need be."""
    if python == OWN_PYTHON:
        # The installation itself, which outlives the worker's virtual environment.
        return Path(sys.executable).resolve()
    prefix = place("pythons", python)
    program = prefix / "bin" / f"python{python}"

    def fetch(lock: int) -> None:
        steps.say(f"fetching Python {python} from conda-forge")
        # The second rules out the build without a GIL, which few wheels suit.
        specs = [f"python {python}.*", f"python_abi {python}.* *_cp{python.replace('.', '')}"]
        variables = {"CONDA_CHANNEL": settings.BATCHLINE_CONDA_CHANNEL}
        with TemporaryDirectory(dir=prefix) as scratch:
            command = [sys.executable, "-P", _INSTALLER, str(prefix), scratch, *specs]
            steps.run(command, prefix, variables, fills=[prefix], locks=[lock])
        steps.run([program, "-I", "-c", "import ssl"], prefix, {})

    try:
        try:
            make_once(prefix, program, fetch, steps)
        except BuildFailed:
            # The installer crashes now and then.
            steps.check()
            make_once(prefix, program, fetch, steps)
    except BuildFailed as error:
        raise BuildFailed(f"cannot fetch Python {python} from conda-forge: {error}") from error
    return program
