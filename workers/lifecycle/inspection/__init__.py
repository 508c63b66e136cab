"""A version's first load: complete its config, run its examples and test its batching."""

from workers.lifecycle.inspection.process import inspect_version, retest_version

__all__ = ["inspect_version", "retest_version"]
