"""Computes one assessment. A web process starts it, so that live requests are not slowed."""

import os
import signal
import sys
import threading

import django

_NICENESS = 5


def main(pk: int) -> None:
    """Compute the assessment, unless the parent process exits first."""
    # The web process handles Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    os.nice(_NICENESS)
    django.setup()
    from inference.quality.requirements.assessments import compute

    compute(pk)


if __name__ == "__main__":
    main(int(sys.argv[1]))
