"""Runs one attempt at an optimization, as the process that `supervisor.py` starts."""

import logging
import os
import shutil
import sys
import threading
import traceback
import warnings
from pathlib import Path

import django

from batchline.core.system.startup import importing


def main(pk: int, number: int, device: str, folder: Path) -> None:
    """Search for the best candidate, and end the optimization with what was found."""

    def follow_worker() -> None:
        os.read(sys.stdin.fileno(), 1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=follow_worker, daemon=True).start()
    with importing():
        django.setup()
        from batchline.core.errors import BatchlineError
        from registry.models import Optimization
        from registry.versions import optimizations
        from workers.logs.sender import SENDER
        from workers.optimization.search import optimize

    # A model prints the rows on which it fails, and a file's reader may warn of a cell.
    SENDER.muted = True
    warnings.simplefilter("ignore")
    attempt = optimizations.attempt_of(pk, number)
    try:
        optimize(attempt, device, folder)
    except BatchlineError as error:
        optimizations.end(attempt, Optimization.Status.FAILED, str(error))
    except Exception as error:
        # Its message may quote a row.
        kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("workers.optimization").error("%s was raised at\n%s", kind, frames)
        problem = f"an unexpected {kind}; see the worker's log"
        optimizations.end(attempt, Optimization.Status.FAILED, problem)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
