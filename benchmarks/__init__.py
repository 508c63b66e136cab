"""Measurements of batchline, each run as `python -m benchmarks.NAME` from a checkout."""


class BenchmarkFailed(Exception):
    """A run gave no figure worth reporting: a wrong answer, an error under load, a missing tool."""
