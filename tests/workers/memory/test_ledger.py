import pytest

from workers.memory import budget
from workers.memory.ledger import Ledger
from workers.supervision.shared_state import MemoryUse

GIB = 2**30


@pytest.mark.parametrize(("size", "free", "limit"), [(512, 20, 19), (10, 2, 1.5), (10, 9, 5)])
def test_models_may_use_what_other_programs_leave(settings, monkeypatch, size, free, limit):
    settings.BATCHLINE_WORKER_MEMORY_BYTES = 0
    monkeypatch.setattr(budget, "usable_memory", lambda: size * GIB)
    monkeypatch.setattr(budget.host, "free_bytes", lambda _: free * GIB)
    assert Ledger(None, "worker", "cpu", MemoryUse()).limit.host == limit * GIB
