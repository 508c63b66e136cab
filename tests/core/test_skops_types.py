"""Importing skops without PyTorch."""

import sys

from batchline.core.config import skops_types


def test_two_threads_can_import_skops_at_once(monkeypatch):
    def overtaken(name):
        monkeypatch.setattr(skops_types, "import_module", lambda name: "skops")
        return skops_types.import_skops()

    adapter = "sklearn.externals.array_api_compat.torch"
    monkeypatch.delitem(sys.modules, adapter, raising=False)
    monkeypatch.setattr(skops_types, "import_module", overtaken)
    assert skops_types.import_skops() == "skops"
    assert adapter not in sys.modules
