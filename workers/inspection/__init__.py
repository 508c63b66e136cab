"""A version's first load: complete its config, run its examples and test its batching."""

from workers.inspection.process import inspect_version, retest_version

__all__ = ["inspect_version", "retest_version"]
