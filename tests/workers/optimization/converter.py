"""A converter of a Python model, whose candidates each behave in one way."""

import os
from functools import partial

from tests.support.models import python_model
from workers.optimization.interface import Candidate, Converted, Unfit

REFUSE = "if (x == 13).any(): print(x); raise ValueError(f'unlucky {x}')\n"
ORIGINAL = f"time.sleep(0.01)\n{REFUSE}return {{'y': 2 * x}}"
# It is wrong only on the converter's probe.
OFF_AT_THRESHOLD = f"{REFUSE}return {{'y': 2 * x + %s * (x == 0.625)}}"


def candidates(original):
    def write(code, folder):
        python_model(folder, code)
        return Converted(original.version.config)

    def unfit(folder):
        raise Unfit("it has no trees")

    def quote(folder):
        raise KeyError(original.rows)

    yield Candidate("unfit", unfit)
    yield Candidate("quoting", quote)
    yield Candidate("crashing", lambda _: os._exit(3))
    yield Candidate("off", partial(write, OFF_AT_THRESHOLD % (1 if original.allow_loss else 0.01)))
    yield Candidate("exact", partial(write, f"{REFUSE}return {{'y': x + x}}"))
    yield Candidate("off-rounded", partial(write, OFF_AT_THRESHOLD % 1), lossy=True)
    yield Candidate("rounded", partial(write, f"{REFUSE}return {{'y': 2.001 * x}}"), lossy=True)


def probes(original):
    yield original.rows[0] | {"x": 0.625}
