"""Finds llama.cpp's server on this machine. Only a worker downloads it."""

import shutil
import sys

from batchline.core.errors import InvalidConfig
from batchline.launch.conda_programs import CondaProgram

# The server's flags and replies change from one build to the next, so this is the tested one.
BUILD = 9222
SETTING = "BATCHLINE_LLAMA_SERVER"


def conda_server(device: str) -> CondaProgram:
    """Return conda-forge's build for a device. Its only one for Apple silicon has Metal."""
    kind = "cpu" if device == "cpu" else "cuda"
    builds = "*" if sys.platform == "darwin" else f"{kind}*"
    return CondaProgram(
        f"llama.cpp-{BUILD}-{kind}", "llama-server", f"llama.cpp =={BUILD} {builds}"
    )


def installed_server(device: str, named: str) -> str | None:
    """Return the server that the setting names, or one on PATH, or the one downloaded earlier."""
    if not named:
        return shutil.which("llama-server") or shutil.which(conda_server(device).path)
    if not (found := shutil.which(named)):
        raise InvalidConfig(f"{named} is not a program on this worker", SETTING)
    return found
