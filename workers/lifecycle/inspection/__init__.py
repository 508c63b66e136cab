"""Inspects a new version: completes its config, runs its examples and tests its batching."""

from workers.lifecycle.inspection.process import inspect_version, retest_version

__all__ = ["inspect_version", "retest_version"]
