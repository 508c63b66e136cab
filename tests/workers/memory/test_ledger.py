import os
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from batchline.core.config.version_config import VersionConfig
from batchline.core.versions import InspectionResult, Version
from workers.memory import budget
from workers.memory.ledger import Ledger
from workers.supervision.shared_state import MemoryUse

GIB = 2**30


@pytest.mark.parametrize(("size", "free", "limit"), [(512, 20, 19), (10, 2, 1.5), (10, 9, 5)])
def test_models_may_use_what_other_programs_leave(settings, monkeypatch, size, free, limit):
    settings.BATCHLINE_WORKER_MEMORY_BYTES = 0
    monkeypatch.setattr(budget, "usable_memory", lambda: size * GIB)
    monkeypatch.setattr(budget.host, "free_bytes", lambda _: free * GIB)
    assert Ledger("worker", "cpu", MemoryUse()).limit.host == limit * GIB


def test_kv_cache_is_charged_in_full_before_it_is_used():
    ledger = Ledger("worker", "cpu", MemoryUse())
    found = InspectionResult(memory_bytes=50 * GIB, overhead_bytes=GIB, cache_bytes=2 * GIB)
    version = Version("uid", "chat", 1, VersionConfig(), found)
    assert ledger.expect(version, 0, shared=False) == (53 * GIB, 0)
    # Where registration recorded no size, the loaded model tells it.
    version = replace(version, inspection=replace(found, cache_bytes=0))
    generator = Mock(cache_bytes=3 * GIB)
    ledger.open(Mock(version=version, pid=os.getpid(), server_pid=None, generator=generator), 0)
    assert ledger.charge() == ledger.expect(version, 0, shared=False) == (54 * GIB, 0)


@pytest.mark.parametrize(("cache", "over"), [(1, False), (3, True)])
def test_kv_cache_that_passes_the_budget_keeps_no_prefixes(settings, caplog, cache, over):
    settings.BATCHLINE_WORKER_MEMORY_BYTES = 52 * GIB
    version = Version("uid", "chat", 1, VersionConfig(), InspectionResult(memory_bytes=50 * GIB))
    generator = Mock(cache_bytes=cache * GIB, over_budget=False)
    instance = Mock(version=version, pid=os.getpid(), server_pid=None, generator=generator)
    Ledger("worker", "cpu", MemoryUse()).open(instance, 0)
    assert generator.over_budget == over == ("3072 MiB it needs 54272 MiB" in caplog.text)
