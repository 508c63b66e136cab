"""Measurements of batchline, each run as `python -m benchmarks.NAME` from a checkout."""

import os

# ONNX Runtime reads this as it is imported, here and in every server that is started.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class BenchmarkFailed(Exception):
    """A run gave no figure worth reporting: a wrong answer, an error under load, a missing tool."""
