"""A pytest plugin for a model's environment, which has no Django or Redis.

Tests that need a server are left out, and a version is inspected in the test's own process.
"""

import sys
from importlib import import_module
from types import SimpleNamespace

sys.modules["workers.lifecycle.inspection.process"] = SimpleNamespace(inspect_version=None)
_helpers = import_module("tests.support.inspected")
_helpers.inspected = _helpers.loaded


def pytest_collection_modifyitems(items):
    servers = {"stack", "make_stack", "redis_client", "settings"}
    items[:] = [item for item in items if servers.isdisjoint(item.fixturenames)]
