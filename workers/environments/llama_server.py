"""Downloads llama.cpp's server for a worker that has none, as a step of a version's build."""

from collections.abc import Sequence
from pathlib import Path

from django.conf import settings

from batchline.core.errors import BatchlineError, Cancelled, InvalidConfig
from workers.environments.folders import building_is_off
from workers.environments.steps import Steps
from workers.runtimes.gguf.program import BUILD, SETTING, conda_server, installed_server


def provide_server(device: str, steps: Steps) -> str:
    """Return the path of the server for this device. Raise InvalidConfig if none can be had."""
    if found := installed_server(device, settings.BATCHLINE_LLAMA_SERVER):
        return found
    program = conda_server(device)

    def install(command: Sequence[str], scratch: Path) -> None:
        steps.check()
        steps.say(f"fetching llama.cpp {BUILD} from conda-forge into {program.prefix}")
        variables = {"CONDA_CHANNEL": settings.BATCHLINE_CONDA_CHANNEL}
        steps.run(command, scratch, variables, fills=[scratch])

    try:
        if not settings.BATCHLINE_BUILD:
            raise building_is_off()
        return str(program.fetch(install))
    except Cancelled:
        raise
    except BatchlineError as error:
        raise InvalidConfig(
            f"found no llama-server, and could not fetch llama.cpp {BUILD} ({error}); "
            f"put one on PATH, or name it in {SETTING}"
        ) from None
